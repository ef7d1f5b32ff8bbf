"""TLS and tokens, with their defaults from the environment. The server reads tokens the same way."""

from __future__ import annotations

import ipaddress
import os
import re
from pathlib import Path
from typing import Union

import grpc

from vlnse_client.errors import UsageError

File = Union[str, "os.PathLike[str]"]

_ON = ("1", "true", "t", "yes", "y", "on", "enable", "enabled")
_OFF = ("0", "false", "f", "no", "n", "off", "disable", "disabled", "never", "none", "null", "")


def is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host.strip("[]"))
    except ValueError:
        return host.lower() == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def is_local(target: str) -> bool:
    """Whether a gRPC target, such as localhost:50051 or dns:///[::1]:50051, stays on this machine."""
    if target.startswith(("unix:/", "unix-abstract:")):
        return True
    target = re.sub(r"^(dns:(///)?|ipv[46]:)(?!\d+$)", "", target)
    host = re.sub(r":\d+$", "", target)
    return is_loopback(target) or is_loopback(host) or host in ("0.0.0.0", "[::]")


def read_file(path: File) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None


def find_tokens(token: str | None, token_file: File | None) -> dict[int, str]:
    """From the arguments, or else from VLNSE_TOKEN_FILE or VLNSE_TOKEN, by the number of their line.

    In a file, settings for the server may follow a token.
    """
    token_file, form = token_file or os.environ.get("VLNSE_TOKEN_FILE"), "[!-~]+"
    if token is not None:
        source, lines = "The token", _numbered(token)
    elif token_file:
        source, lines, form = str(token_file), token_lines(token_file), rf"{form}(\s+(\w+=|#).*)?"
    elif os.environ.get("VLNSE_TOKEN"):
        source, lines = "VLNSE_TOKEN", _numbered(os.environ["VLNSE_TOKEN"])
    else:
        return {}
    faulty = [number for number, line in lines.items() if not re.fullmatch(form, line)]
    if faulty or not lines:
        where = f"{source}, line {faulty[0]}," if len(lines) > 1 else source
        raise UsageError(f"{where} must hold a token of printable ASCII without spaces.")
    return lines


def token_lines(path: File) -> dict[int, str]:
    lines = _numbered(read_file(path).decode("utf-8-sig", "replace"))
    return {number: line for number, line in lines.items() if not line.startswith("#")}


def _numbered(text: str) -> dict[int, str]:
    return {number: line.strip() for number, line in enumerate(text.splitlines(), 1) if line.strip()}


def channel_credentials(
    tls: bool | None, ca_file: File | None, cert_file: File | None, key_file: File | None
) -> grpc.ChannelCredentials | None:
    """None for plain text. Giving any of the files turns TLS on."""
    if tls is not None and str(tls) and not is_on("tls", tls):
        if ca_file or cert_file or key_file:
            raise UsageError("tls=False asks for plain text, and a certificate file for TLS. Give only one.")
        return None
    ca_file = ca_file or os.environ.get("VLNSE_CA_FILE")
    cert_file = cert_file or os.environ.get("VLNSE_CERT_FILE")
    key_file = key_file or os.environ.get("VLNSE_KEY_FILE")
    if bool(cert_file) != bool(key_file):
        raise UsageError("Mutual TLS needs both a certificate file and a key file.")
    if not (switched_on("VLNSE_TLS") or tls or ca_file or cert_file):
        return None
    roots, key, chain = (read_file(path) if path else None for path in (ca_file, key_file, cert_file))
    return grpc.ssl_channel_credentials(roots, key, chain)


def switch_position(value: object) -> bool | None:
    """None for a value that says neither on nor off. Docker's files of variables keep their quotes."""
    word = str(value).strip(" \t\r\n\"'").lower()
    return True if word in _ON else False if word in _OFF else None


def is_on(name: str, value: object) -> bool:
    """A setting may come from a file or a shell as text, and to Python the text "false" is true."""
    if (position := switch_position(value)) is None:
        raise UsageError(f"{name} is {value!r}, which is neither on nor off. Give 1 or 0.")
    return position


def switched_on(variable: str) -> bool:
    return is_on(variable, os.environ.get(variable))
