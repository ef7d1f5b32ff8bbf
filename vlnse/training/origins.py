"""Weights to start from: a member, an ensemble's average, the authors' pre-training, or a BERT."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from vlnse.base.errors import InputError, some_of, with_cause
from vlnse.members.averaging import average_of
from vlnse.members.checkpoint import architecture_of
from vlnse.members.checkpoint_files import authors_weights, read_pickle
from vlnse.members.ensemble_file import MemberEntry, is_ensemble_file, read_ensemble_file
from vlnse.members.loading import load_member, load_members
from vlnse.members.member import History, Member
from vlnse.members.snapshot import is_safetensors
from vlnse.members.vocabulary import BERT, load_tokenizer, vocabulary_in
from vlnse.models.checkpoint_keys import BERT_ROOT, CheckpointKeys, Shapes, text_names, text_sizes
from vlnse.models.policy import Policy
from vlnse.models.prevalent import Prevalent
from vlnse.training.teacher import Teacher
from vlnse.world.feature_identity import FeatureIdentity
from vlnse.world.text import TextKind, Tokenizer

_PLAIN_BERT = CheckpointKeys(marker="", names=text_names("", "encoder.layer.#."), sizes=text_sizes)


@dataclass(frozen=True)
class Origin:
    weights: dict[str, Tensor]
    keys: CheckpointKeys | None  # how the weights are named; None for our own names
    sizes: dict[str, Any]  # the model settings that these weights decide
    tokenizer: Tokenizer
    text_kind: TextKind = "word-pieces"
    history: History = field(default_factory=History)
    features: FeatureIdentity | None = None  # None for weights that are not a member's

    def name_of(self, key: str) -> str:
        return self.keys.theirs(key) if self.keys else key

    def fitting(self, policy: Policy) -> dict[str, Tensor]:
        """By the policy's names."""
        return {
            key: self.weights[name]
            for key, wanted in policy.state_dict().items()
            if (name := self.name_of(key)) in self.weights and self.weights[name].shape == wanted.shape
        }

    def load_into(self, policy: Policy) -> list[str]:
        """Copy every weight that fits, and say what was and was not loaded."""
        wanted, fitting = policy.state_dict(), self.fitting(policy)
        if not fitting:
            raise InputError(
                f"None of the weights of --init fit this {policy.arch} model. Check --arch and the sizes."
            )
        policy.load_state_dict(fitting, strict=False)
        unused = self.weights.keys() - set(map(self.name_of, fitting))
        return [
            f"{label} {len(names)} tensors: {some_of({part_name(key) for key in names}, 30)}"
            for label, names in [
                ("Loaded", fitting),
                ("Left fresh", wanted.keys() - fitting),
                ("Did not use", unused),
            ]
            if names
        ]


def read_origin(init: str, vocab: str | None, teacher: Teacher | None = None) -> Origin:
    """What `teacher` has loaded is not loaded again."""
    path = Path(init).expanduser()
    if teacher and (member := teacher.member_at(path)):
        return _from_member(member)
    if path.is_dir() and (path / "pytorch_model.bin").exists():
        # PREVALENT's and OSCAR's folders hold layers that transformers would drop.
        saved = read_pickle(path / "pytorch_model.bin")
        return _pretrained(saved, init, vocab or (str(path) if vocabulary_in(path) else BERT))
    if not path.is_file():
        return _from_transformers(str(path), vocab)
    if is_ensemble_file(path):
        file = read_ensemble_file(path)
        entries = [entry.model_copy(update={"pretraining": True}) for entry in file.members]
        return _from_member(average_of(file, load_members(entries)))
    if not is_safetensors(path) and not architecture_of(authors_weights(saved := read_pickle(path))):
        return _pretrained(saved, init, vocab or BERT)
    entry = MemberEntry(path=init, vocab=None if is_safetensors(path) else vocab, pretraining=True)
    return _from_member(load_member(entry.resolved(Path.cwd())))


def _from_member(member: Member) -> Origin:
    sizes = member.policy.config.model_dump(
        exclude={"feature_width", "vocab_size", "dropout", "attention_dropout"}
    )
    weights, text_kind = member.policy.state_dict(), member.policy.text_kind
    return Origin(weights, None, sizes, member.tokenizer, text_kind, member.history, member.features)


def _from_transformers(name: str, vocab: str | None) -> Origin:
    from transformers import BertConfig, BertModel

    from vlnse.pictures.torch_encoder import quiet_transformers

    try:
        with quiet_transformers():
            kind = BertConfig.get_config_dict(name)[0].get("model_type", "bert")
            model = BertModel.from_pretrained(name) if kind == "bert" else None
    except Exception as error:  # the hub, safetensors and transformers each have their own
        raise InputError(
            f"--init {name} is no file here, and transformers could not load it: {with_cause(error)} "
            "Check the path, or else the model's name, the connection and any proxy."
        ) from None
    if model is None:
        raise InputError(f"--init {name} is a {kind} model. Only BERT's layers match ours.")
    origin = _pretrained(model.state_dict(), name, vocab or name)
    return Origin(
        origin.weights,
        origin.keys,
        origin.sizes | {"heads": model.config.num_attention_heads},
        origin.tokenizer,
        history=History(trained_on=[], selected_on=[]),
    )


def _pretrained(saved: Any, source: str, vocab: str) -> Origin:
    weights = {
        re.sub(r"^(module\.)?(bert\.)?", "", str(key))
        .replace(".gamma", ".weight")
        .replace(".beta", ".bias"): weight
        for key, weight in (saved.items() if isinstance(saved, dict) else ())
        if isinstance(weight, Tensor)
    }
    keys = _PLAIN_BERT
    if Prevalent.checkpoint and any(key.startswith("lalayer.") for key in weights):
        keys, weights = Prevalent.checkpoint, {BERT_ROOT + key: weight for key, weight in weights.items()}
    try:
        sizes = text_sizes(Shapes(keys, weights))
    except InputError as error:
        raise InputError(f"--init {source} is neither a member nor a BERT's weights: {error}") from None
    del sizes["text_layers"]  # the architecture takes as many as it needs
    return Origin(weights, keys, sizes, vocabulary_named("word-pieces", vocab))


def vocabulary_named(kind: TextKind, name: str) -> Tokenizer:
    path = Path(name).expanduser()
    return load_tokenizer(kind, path if path.exists() or path.suffix in (".txt", ".json") else name)


def part_name(key: str) -> str:
    """A weight's layer or module, for a short report."""
    key = key.removeprefix(BERT_ROOT)
    in_layer = re.match(r".*?\.\d+\.[^.]+", key)
    return re.sub(r"\.\d+\.", ".*.", in_layer[0]) if in_layer else key.rpartition(".")[0]
