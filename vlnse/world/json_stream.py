"""Reads the entries of a JSON list or of JSON Lines one at a time, so that a file's size does not matter."""

import codecs
import gzip
import json
import zlib
from collections.abc import Iterator
from io import BufferedReader
from pathlib import Path
from typing import Any

from vlnse.base.errors import InputError


def json_entries(path: Path) -> Iterator[Any]:
    import ijson

    count = 0
    with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
        try:
            for entry in _entries(file):
                count += 1
                yield entry
        except (ijson.JSONError, ValueError, EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise InputError(
                f"{path} is cut off, or is not a JSON list or JSON Lines in UTF-8: after {count} entries, "
                f"{_cause(error)}. Download it again, or correct it there."
            ) from None


def _entries(file: gzip.GzipFile | BufferedReader) -> Iterator[Any]:
    import ijson

    if file.peek(3).startswith(codecs.BOM_UTF8):
        file.read(3)
    if file.peek(1).lstrip().startswith(b"{"):
        return (json.loads(line.decode()) for line in file if line.strip())
    entries: Iterator[Any] = ijson.items(file, "item", use_float=True)
    return entries


def _cause(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return error.msg  # without its position, which counts within one line
    if error.args and isinstance(error.args[0], bytes):  # ijson's message, where it cannot quote the text
        return "the text is not UTF-8"
    return str(error).partition("\n")[0].rstrip(".")
