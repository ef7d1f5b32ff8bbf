"""The name by which a robot, the server's log and a recording all know one episode."""

from __future__ import annotations

import secrets

from vlnse_client.errors import InvalidInput

MAX_ID_CHARS = 128
ID_RULE = f"episode_id must be 1 to {MAX_ID_CHARS} printable characters, with no space at either end."


def is_episode_id(text: object) -> bool:
    return (
        isinstance(text, str)
        and 0 < len(text) <= MAX_ID_CHARS
        and text.isprintable()
        and text == text.strip()
    )


def episode_id_or_new(given: str | None) -> str:
    if given is None:
        return secrets.token_hex(8)
    if not is_episode_id(given):
        raise InvalidInput(ID_RULE)
    return given
