"""Reads the entries of a JSON list or of JSON Lines one at a time, so that a file's size does not matter."""

import codecs
import gzip
import json
import re
import zlib
from collections.abc import Iterator
from io import BufferedReader, TextIOWrapper
from pathlib import Path
from typing import Any

from vlnse.base.errors import InputError
from vlnse.base.files import ends_early, refuse_placeholder

_CHUNK = 1 << 16  # characters
_NOT_SPACE = re.compile(r"\S")
# JSON has no NaN or Infinity. Python and pandas write them all the same, where a value is missing.
_DECODER = json.JSONDecoder(parse_constant=lambda _: None)


def json_entries(path: Path) -> Iterator[Any]:
    refuse_placeholder(path)
    if path.is_file() and not path.stat().st_size:
        raise InputError(f"{path} is empty.")
    count = 0
    with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
        try:
            for entry in _entries(file):
                count += 1
                yield entry
        except (ValueError, RecursionError, EOFError, gzip.BadGzipFile, zlib.error) as error:
            if _ends_early(error):
                raise InputError(f"{path} is cut off after {count} entries. Download it again.") from None
            raise InputError(
                f"{path} is not a JSON list or JSON Lines in UTF-8: after {count} entries, {_cause(error)}. "
                "Correct it there."
            ) from None


def _entries(file: gzip.GzipFile | BufferedReader) -> Iterator[Any]:
    if file.peek(3).startswith(codecs.BOM_UTF8):
        file.read(3)
    if file.peek(1).lstrip().startswith(b"{"):
        return _objects(file)
    return _items(TextIOWrapper(file, "utf-8"))


def _items(file: TextIOWrapper) -> Iterator[Any]:
    """Of one list. An item that runs past the text in hand is decoded again with more."""
    text, place = file.read(_CHUNK).lstrip(), 1
    if not text.startswith("["):
        raise ValueError("it does not begin with [ or {")
    closed = text[1:].strip() == "]"
    if closed:
        place = len(text)
    while not closed:
        try:
            item, end = _DECODER.raw_decode(text, _after_space(text, place))
            end = _after_space(text, end)
            if not text.startswith((",", "]"), end):
                raise json.JSONDecodeError("Expecting ',' delimiter", text, end)
        except json.JSONDecodeError as error:
            if not ends_early(error):
                raise
            if not (more := file.read(max(_CHUNK, len(text) - place))):
                raise EOFError from None
            text, place = text[place:] + more, 0
        else:
            yield item
            place, closed = end + 1, text[end] == "]"
    if (text[place:] + file.read(_CHUNK)).strip():
        raise ValueError("more follows the end of the list")


def _after_space(text: str, place: int) -> int:
    return found.start() if (found := _NOT_SPACE.search(text, place)) else len(text)


def _objects(file: gzip.GzipFile | BufferedReader) -> Iterator[Any]:
    """One on each line, or else one that takes up the whole file."""
    lines = (line for line in file if line.strip())
    first = next(lines)
    try:
        value = _DECODER.decode(first.decode())
    except json.JSONDecodeError:
        value = _DECODER.decode((first + file.read()).decode())
    yield value
    yield from (_DECODER.decode(line.decode()) for line in lines)


def _ends_early(error: Exception) -> bool:
    if isinstance(error, json.JSONDecodeError):  # a line that has its line end is whole
        return ends_early(error) and not error.doc.endswith("\n")
    return isinstance(error, EOFError)


def _cause(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return error.msg  # without its position, which counts within one line
    if isinstance(error, UnicodeDecodeError):
        return "the text is not UTF-8"
    return str(error).partition("\n")[0].rstrip(".")
