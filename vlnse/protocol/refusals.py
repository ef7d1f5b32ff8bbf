"""A request that is not served. The cause labels metrics and logs; only the caller sees the message."""


class Refused(Exception):
    def __init__(self, cause: str, message: str) -> None:
        super().__init__(message)
        self.cause = cause


class OversizedStep(Refused):
    """One that was refused before it was parsed."""

    def __init__(self, tag: int, message: str) -> None:
        super().__init__("invalid_input", message)
        self.tag = tag


def invalid(message: str) -> Refused:
    return Refused("invalid_input", message)
