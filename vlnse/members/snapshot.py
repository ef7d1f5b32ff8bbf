"""Our own format for a member: safetensors, with everything else as JSON in its header."""

import json
from pathlib import Path
from typing import Any, TypeVar

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save
from torch import Tensor

from vlnse.base.errors import InputError
from vlnse.base.files import Record, atomic, check_version, parse, refuse_placeholder
from vlnse.members.member import History, Member, empty_policy, fill
from vlnse.models.registry import architecture
from vlnse.world.feature_identity import FeatureIdentity
from vlnse.world.text import Tokenizer

T = TypeVar("T")

VERSION = 2  # 2 added the scale of the features
SUFFIX = ".safetensors"
_FROZEN = "frozen/"  # how the names of ETPNav's encoders begin


class SnapshotHeader(Record):
    version: int = VERSION
    arch: str
    config: dict[str, Any]
    tokenizer: str
    features: FeatureIdentity
    history: History


def snapshot_path(run: Path, period: int) -> Path:
    return run / "snapshots" / f"period-{period:02}{SUFFIX}"


def snapshots_of(run: Path) -> list[Path]:
    """Of the periods that have ended, in order. They never change afterwards."""
    return sorted((run / "snapshots").glob(f"period-*{SUFFIX}"), key=lambda path: (len(path.name), path.name))


def is_safetensors(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(9)[8:] == b"{"  # the header's length, then its JSON


def save_snapshot(path: Path, member: Member) -> None:
    header = SnapshotHeader(
        arch=member.policy.arch,
        config=member.policy.config.model_dump(),
        tokenizer=member.tokenizer.definition,
        features=member.features,
        history=member.history,
    )
    frozen = {_FROZEN + key: weight for key, weight in member.frozen.items()}
    write_tensor_file(path, header, member.policy.state_dict() | frozen)


def read_header(path: Path) -> SnapshotHeader:
    return read_tensor_header(path, SnapshotHeader, VERSION)


def write_tensor_file(path: Path, header: Record, tensors: dict[str, Tensor]) -> None:
    stored = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    with atomic(path) as draft:
        # Through Python, so that a full disk is an OSError like any other.
        draft.write_bytes(save(stored, {"vlnse": header.model_dump_json()}))


def read_tensor_header(path: Path, kind: type[T], newest: int) -> T:
    refuse_placeholder(path)
    try:
        with safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {})["vlnse"])
    except (SafetensorError, json.JSONDecodeError) as error:
        raise InputError(f"{path} is damaged or cut off ({error}). Copy it again.") from None
    except KeyError:
        raise InputError(
            f"{path} is not a vlnse snapshot, but another project's weights. "
            "To start training from pretrained weights, use `vlnse train --init`."
        ) from None
    check_version(header, newest, path)
    return parse(kind, header, path)


def load_snapshot(path: Path, name: str, arch: str | None = None, **settings: Any) -> Member:
    """`arch` and `settings` override what the snapshot records."""
    header = read_header(path)
    kind = architecture(arch or header.arch)
    policy = empty_policy(kind, parse(kind.Config, header.config | settings, path))
    weights = load_file(path)
    frozen = {
        key.removeprefix(_FROZEN): weights.pop(key).clone() for key in [*weights] if key.startswith(_FROZEN)
    }
    fill(policy, weights, path)
    return Member(name, policy, Tokenizer(header.tokenizer), header.features, header.history, frozen=frozen)
