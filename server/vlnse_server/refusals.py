"""The gRPC status for each cause of a refusal."""

from grpc import StatusCode

STATUS = {
    "invalid_input": StatusCode.INVALID_ARGUMENT,
    "unauthenticated": StatusCode.UNAUTHENTICATED,
    "bundle_mismatch": StatusCode.FAILED_PRECONDITION,
    "episodes": StatusCode.RESOURCE_EXHAUSTED,
    "memory": StatusCode.RESOURCE_EXHAUSTED,
    "queue": StatusCode.RESOURCE_EXHAUSTED,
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
FULL = ("episodes", "memory", "queue")
