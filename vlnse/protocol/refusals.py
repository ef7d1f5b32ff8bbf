"""A request that is not served. The cause labels metrics and logs."""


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
