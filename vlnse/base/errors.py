"""The one error that users are meant to see."""

from collections.abc import Collection
from difflib import get_close_matches


class InputError(Exception):
    """Something that the user gave cannot be used. The message names the cause and the remedy."""


def unknown_name(kind: str, name: str, known: Collection[str]) -> InputError:
    guess = "".join(f" Did you mean {close}?" for close in get_close_matches(name, list(known), n=1))
    return InputError(f"There is no {kind} {name!r}.{guess} The choices are {', '.join(known)}.")


def some_of(names: Collection[str], shown: int = 5) -> str:
    more = f" and {len(names) - shown} more" if len(names) > shown else ""
    return ", ".join(sorted(names)[:shown]) + more


def first_line(error: BaseException) -> str:
    """Of a library's error, as one sentence of ours."""
    return (str(error).strip() or type(error).__name__).partition("\n")[0].rstrip(".") + "."


def with_cause(error: BaseException) -> str:
    """transformers says only that it cannot load a model, even where a proxy or a download failed."""
    chain = [error]
    while (earlier := chain[-1].__cause__ or chain[-1].__context__) and earlier not in chain:
        chain.append(earlier)
    said, cause = first_line(error), first_line(chain[-1])
    return said if cause in said else f"{said.partition('. ')[0].rstrip('.')}: {cause}"
