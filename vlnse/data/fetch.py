"""Downloads that resume, and that take their place only once their checksum is right."""

import time
from collections.abc import Sequence
from http import HTTPStatus
from http.client import HTTPException
from pathlib import Path
from ssl import SSLError
from urllib.error import HTTPError, URLError
from urllib.request import Request, urlopen

from vlnse.base.errors import InputError, some_of
from vlnse.base.files import atomic
from vlnse.base.locks import locked
from vlnse.base.terminal import progress
from vlnse.data.catalogue import PublicFile

_ATTEMPTS = 3
_TIMEOUT = 30  # seconds of silence
_LARGEST = 100 << 20  # bytes; GitHub holds no larger file


def fetch(data: Path, files: Sequence[PublicFile], host: str) -> int:
    """Download those of `files` that `data` lacks, and count them. No file is ever replaced."""
    if not host.startswith(("https://", "http://")):
        raise InputError(f"--mirror must start with https:// or http://, and {host!r} does not.")
    with locked(data):
        missing = [file for file in files if not (data / file.target).exists()]
        with progress("Files", len(files), done=len(files) - len(missing)) as advance:
            for file in missing:
                _download(file, file.url(host), data / file.target)
                advance(1)
        _list_scans(data / "connectivity")
    if changed := [file.target for file in files if not file.matches(data / file.target)]:
        raise InputError(
            f"Files already in {data} differ from the published ones, and were left alone: "
            f"{some_of(changed)}. To get the published ones, move these away and run this again."
        )
    return len(missing)


def _list_scans(graphs: Path) -> None:
    """MatterSim loads the buildings that scans.txt names."""
    scans = sorted(file.name.rpartition("_")[0] for file in graphs.glob("[!.]*_connectivity.json"))
    if scans and not (graphs / "scans.txt").exists():
        with atomic(graphs / "scans.txt") as draft:
            draft.write_text("".join(f"{scan}\n" for scan in scans), encoding="utf-8")


def _download(file: PublicFile, url: str, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    part = target.with_name(f"{target.name}.part")
    for attempt in range(_ATTEMPTS):
        time.sleep(attempt / 4)
        try:
            _receive(url, part, file.size or _LARGEST)
        except (URLError, HTTPException, ConnectionError, TimeoutError, SSLError) as error:
            cause = str(error) if isinstance(error, HTTPError) else str(getattr(error, "reason", error))
            continue
        if file.matches(part):
            part.replace(target)
            return
        part.unlink()  # the fault may lie in the part that was kept, so start afresh
        cause = "what arrived has the wrong checksum"
    raise InputError(
        f"Could not download {url}: {cause}. Check the connection, proxy or --mirror, and run this again; "
        "it resumes where it stopped."
    )


def _receive(url: str, part: Path, limit: int) -> None:
    """Append the rest of the file to `part`, stopping soon after `limit` bytes."""
    have = part.stat().st_size if part.exists() else 0
    try:
        response = urlopen(
            Request(url, headers={"Range": f"bytes={have}-"} if have else {}), timeout=_TIMEOUT
        )
    except HTTPError as error:
        error.close()
        if have and error.code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            return  # nothing is left to send
        raise
    # A server that ignores the range sends the whole file.
    with response, part.open("ab" if response.status == HTTPStatus.PARTIAL_CONTENT else "wb") as out:
        while out.tell() <= limit and (chunk := response.read1(1 << 16)):
            out.write(chunk)
        if response.length and out.tell() <= limit:
            raise ConnectionError("the connection closed before the end of the file")
