"""A request that is not served. The cause labels metrics and logs."""

from grpc import StatusCode

STATUS = {
    "invalid_input": StatusCode.INVALID_ARGUMENT,
    "unauthenticated": StatusCode.UNAUTHENTICATED,
    "forbidden": StatusCode.PERMISSION_DENIED,
    "bundle_mismatch": StatusCode.FAILED_PRECONDITION,
    "episodes": StatusCode.RESOURCE_EXHAUSTED,
    "memory": StatusCode.RESOURCE_EXHAUSTED,
    "queue": StatusCode.RESOURCE_EXHAUSTED,
    "share": StatusCode.RESOURCE_EXHAUSTED,
    "other_worker": StatusCode.RESOURCE_EXHAUSTED,
    "message_size": StatusCode.RESOURCE_EXHAUSTED,
    "moved": StatusCode.UNAVAILABLE,
    "draining": StatusCode.UNAVAILABLE,
    "idle": StatusCode.UNAVAILABLE,
    "hung": StatusCode.UNAVAILABLE,
    "sick": StatusCode.UNAVAILABLE,
    "model_failure": StatusCode.DATA_LOSS,
    "internal": StatusCode.INTERNAL,
}
FAULTS = ("hung", "sick", "model_failure", "internal")  # the server's own; metrics count them as errors
FULL = ("episodes", "memory", "queue", "share")


class Refused(Exception):
    def __init__(self, cause: str, message: str, logged: str | None = None) -> None:
        """`logged` takes the place, in the log, of a message that quotes the instruction."""
        super().__init__(message)
        self.cause, self.logged = cause, logged or message


class OversizedStep(Refused):
    """One that was refused before it was parsed."""

    def __init__(self, tag: int, message: str) -> None:
        super().__init__("invalid_input", message)
        self.tag = tag


def invalid(message: str) -> Refused:
    return Refused("invalid_input", message)
