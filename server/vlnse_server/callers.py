"""Who is calling: the client that a token stands for, and what it may use."""

import re
import shlex
from collections.abc import Iterable
from dataclasses import dataclass

from vlnse.base.errors import InputError

SETTINGS = {"name", "episodes", "models"}
FORM = "TOKEN name=robot-1 episodes=4 models=office,depot"


@dataclass(frozen=True)
class Caller:
    name: str | None = None  # tokens of one name are one client, and so are all those with none
    max_episodes: int | None = None
    models: frozenset[str] | None = None  # None allows all

    def may_use(self, model: str) -> bool:
        return self.models is None or model in self.models

    def allowed(self, models: Iterable[str]) -> list[str]:
        return sorted(filter(self.may_use, models))


def read_callers(lines: dict[int, str], source: str) -> dict[str, Caller]:
    """By token, from a token file's numbered lines. No error quotes a line, since it holds a secret."""
    callers, by_name = dict[str, Caller](), dict[str | None, Caller]()
    for number, line in lines.items():
        token, *settings = line.split(maxsplit=1)
        try:
            if token.startswith(tuple(f"{each}=" for each in SETTINGS)):
                raise ValueError("a line must begin with the token")
            caller = _caller("".join(settings))
            if by_name.setdefault(caller.name, caller) != caller:
                raise ValueError("an earlier line gives this name other limits")
            if callers.setdefault(token, caller) != caller:
                raise ValueError("an earlier line gives this token another name")
        except ValueError as error:
            raise InputError(f"{source}, line {number}: {error}. A full line reads: {FORM}") from None
    return callers


def _caller(settings: str) -> Caller:
    words = shlex.split(re.sub(r",\s+", ",", settings), comments=True)
    given = {key: value for key, _, value in (word.partition("=") for word in words)}
    if len(given) < len(words) or not given.keys() <= SETTINGS:
        raise ValueError("only name=, episodes= and models= may follow a token, once each")
    if not all(given.values()):
        raise ValueError("a setting has no value")
    if given and "name" not in given:
        raise ValueError("a token with limits needs a name")
    if not re.fullmatch("[1-9][0-9]*", given.get("episodes", "1")):
        raise ValueError("episodes= must be a whole number above 0")
    models = (each.removesuffix(".bundle") for each in given.get("models", "").split(","))
    return Caller(
        given.get("name"),
        int(given["episodes"]) if "episodes" in given else None,
        frozenset(models) if "models" in given else None,
    )
