"""A trained policy with all that is needed to run it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from pydantic import JsonValue
from torch import Tensor
from torch.overrides import TorchFunctionMode

from vlnse.base.errors import InputError, some_of
from vlnse.base.files import Record, parse
from vlnse.ensemble.spec import MemberSpec
from vlnse.models.policy import Policy, PolicyConfig
from vlnse.world.feature_identity import FeatureIdentity
from vlnse.world.text import Tokenizer

Model = TypeVar("Model", bound=torch.nn.Module)


class History(Record):
    """How a snapshot came to be. None means unknown, which is not the same as no buildings."""

    trained_on: list[str] | None = None
    selected_on: list[str] | None = None
    iteration: int | None = None
    period: int | None = None  # from 1
    val_split: str | None = None
    metrics: dict[str, float] = {}
    notes: dict[str, JsonValue] = {}

    def routes_in(self, scan: str) -> set[str] | None:
        """The routes of a building that it was trained or selected on. None if that is not known."""
        buildings = union([self.trained_on, self.selected_on])
        if buildings is not None and scan not in buildings:
            return set()
        recorded: Any = self.notes.get("routes", {})  # kept for splits of one building
        return set(recorded[scan]) if scan in recorded else None


@dataclass(frozen=True)
class Member:
    name: str
    policy: Policy
    tokenizer: Tokenizer
    features: FeatureIdentity
    history: History = field(default_factory=History)
    assumptions: tuple[str, ...] = ()  # what its file did not say, and nobody else did
    frozen: Mapping[str, Tensor] = field(default_factory=dict, repr=False)  # ETPNav's encoders: see frozen.py

    @property
    def stacking_shape(self) -> tuple[str, ...] | None:
        """Equal for members that a GPU can run as one model. None if it must run by itself."""
        policy = self.policy
        if not (policy.stackable and policy.batch_kind().pad):
            return None
        return policy.arch, policy.config.model_dump_json(exclude={"max_moves"}), self.tokenizer.definition

    @property
    def spec(self) -> MemberSpec:
        policy = self.policy
        fields = {
            "name": self.name,
            "arch": policy.arch,
            "max_tokens": policy.config.max_tokens,
            "max_moves": policy.config.max_moves,
            "needs_panorama": policy.needs_panorama,
            "ragged": policy.ragged,
            "reads": policy.reads,
            "closes_cut_text": policy.closes_cut_text,
            "move_cap": policy.config.move_cap,
            "parts": dict(policy.reads_parts),
            "outputs": dict(policy.adds_outputs),
        }
        return parse(MemberSpec, fields, f"The architecture {policy.arch}")


def union(buildings: Sequence[Sequence[str] | None]) -> list[str] | None:
    """Unknown if any part is."""
    return None if None in buildings else sorted({scan for part in buildings for scan in part or ()})


def shared_history(members: Sequence[Member]) -> History:
    return History(
        trained_on=union([member.history.trained_on for member in members]),
        selected_on=union([member.history.selected_on for member in members]),
    )


class _NoInitialisation(TorchFunctionMode):
    """Random weights that are about to be replaced would take most of the time of loading."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__module__", None) == "torch.nn.init":
            return kwargs["tensor"]
        return func(*args, **kwargs or {})


def uninitialised() -> TorchFunctionMode:
    """For building a model that `fill` will then give its weights."""
    return _NoInitialisation()


def empty_policy(architecture: type[Policy], config: PolicyConfig) -> Policy:
    with uninitialised():
        return architecture(config)


def fill(
    policy: Model, weights: dict[str, Tensor], source: object, labels: dict[str, str] | None = None
) -> Model:
    """Give a model exactly its weights. Errors call a weight by its entry in `labels`."""
    wanted, label = policy.state_dict(), (labels or {}).get
    if missing := wanted.keys() - weights.keys():
        raise InputError(f"{source} lacks {some_of([label(key, key) for key in missing])}.")
    if unknown := weights.keys() - wanted.keys():
        raise InputError(f"{source} has weights that its kind of model does not: {some_of(unknown)}.")
    for key, weight in weights.items():
        if weight.shape != wanted[key].shape:
            raise InputError(
                f"{source}: {label(key, key)} has shape {list(weight.shape)}, "
                f"and the rest of the model needs {list(wanted[key].shape)}."
            )
        if not torch.isfinite(weight.sum()):
            raise InputError(f"{source}: {label(key, key)} holds NaN or infinity. Its training diverged.")
    policy.load_state_dict(weights, assign=True)
    return policy.eval()
