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
from vlnse.base.files import ends_early, refuse_placeholder


def json_entries(path: Path) -> Iterator[Any]:
    import ijson

    refuse_placeholder(path)
    if path.is_file() and not path.stat().st_size:
        raise InputError(f"{path} is empty.")
    count = 0
    with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
        try:
            for entry in _entries(file):
                count += 1
                yield entry
        except (ijson.JSONError, ValueError, EOFError, gzip.BadGzipFile, zlib.error) as error:
            if _ends_early(error):
                raise InputError(f"{path} is cut off after {count} entries. Download it again.") from None
            raise InputError(
                f"{path} is not a JSON list or JSON Lines in UTF-8: after {count} entries, {_cause(error)}. "
                "Correct it there."
            ) from None


def _entries(file: gzip.GzipFile | BufferedReader) -> Iterator[Any]:
    import ijson

    if file.peek(3).startswith(codecs.BOM_UTF8):
        file.read(3)
    if file.peek(1).lstrip().startswith(b"{"):
        return _objects(file)
    entries: Iterator[Any] = ijson.items(file, "item", use_float=True)
    return entries


def _objects(file: gzip.GzipFile | BufferedReader) -> Iterator[Any]:
    """One on each line, or else one that takes up the whole file."""
    lines = (line for line in file if line.strip())
    first = next(lines)
    try:
        value = json.loads(first.decode())
    except json.JSONDecodeError:
        value = json.loads((first + file.read()).decode())
    yield value
    yield from (json.loads(line.decode()) for line in lines)


def _ends_early(error: Exception) -> bool:
    if isinstance(error, json.JSONDecodeError):  # a line that has its line end is whole
        return ends_early(error) and not error.doc.endswith("\n")
    return isinstance(error, EOFError) or "premature EOF" in str(error)


def _cause(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return error.msg  # without its position, which counts within one line
    if error.args and isinstance(error.args[0], bytes):  # ijson's message, where it cannot quote the text
        return "the text is not UTF-8"
    return str(error).partition("\n")[0].rstrip(".")
