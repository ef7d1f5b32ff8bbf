"""What can go wrong. `cause` is a short, stable name for logs and counts."""

from __future__ import annotations

import re

from grpc import StatusCode


class VlnseError(Exception):
    cause = "error"
    episode_id: str | None = None  # if it happened in an episode

    def __str__(self) -> str:
        return super().__str__() + (f" (episode {self.episode_id})" if self.episode_id else "")


class InvalidInput(VlnseError):
    """The instruction or observation cannot be used."""

    cause = "invalid_input"


class UsageError(VlnseError):
    """Bad settings, overlapping steps, or a call on something closed."""

    cause = "usage"


class ServerFull(VlnseError):
    cause = "server_full"


class Unavailable(VlnseError):
    """No server could be reached, or none would go on with the episode."""

    cause = "unavailable"


class DeadlineExceeded(VlnseError):
    cause = "deadline"


class Unauthenticated(VlnseError):
    """The token is missing, wrong or revoked, or is not for this model."""

    cause = "unauthenticated"


class BundleMismatch(VlnseError):
    """No server has the model, the pinned bundle, or one that can take over the episode."""

    cause = "bundle_mismatch"


class ModelFailure(VlnseError):
    """The model raised, or gave scores that are not finite."""

    cause = "model_failure"


_BY_STATUS: dict[StatusCode, type[VlnseError]] = {
    StatusCode.INVALID_ARGUMENT: InvalidInput,
    StatusCode.RESOURCE_EXHAUSTED: ServerFull,
    StatusCode.FAILED_PRECONDITION: BundleMismatch,
    StatusCode.UNAUTHENTICATED: Unauthenticated,
    StatusCode.PERMISSION_DENIED: Unauthenticated,
    StatusCode.DATA_LOSS: ModelFailure,
}
_BY_CAUSE: dict[str, type[VlnseError]] = {
    "invalid_input": InvalidInput,
    "model_failure": ModelFailure,
    "bundle_mismatch": BundleMismatch,
}
# gRPC has no status of their own for these.
_NO_CONNECTION = re.compile("failed to connect|all backends failing|resol|empty address list", re.IGNORECASE)


class Unreachable(Unavailable):
    """Not even a connection was made."""


def from_status(address: str, code: StatusCode, details: str) -> VlnseError:
    if code == StatusCode.RESOURCE_EXHAUSTED and "larger than max" in details:
        return InvalidInput(f"The request is past the server's limit on message size: {details}")
    if code in _BY_STATUS:
        return _BY_STATUS[code](details)
    if code == StatusCode.UNAVAILABLE and _NO_CONNECTION.search(details):
        return Unreachable(
            f"Cannot connect to {address}. Check that a server listens there, and that both sides agree "
            f"on TLS. ({details})"
        )
    # Balancers report a lost replica under many codes, so all the rest are worth another try.
    return Unavailable(f"{address} ended the call with {code.name}: {details}")


def from_refusal(cause: str, message: str) -> VlnseError:
    return _BY_CAUSE.get(cause, VlnseError)(message)
