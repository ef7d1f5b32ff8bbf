"""Where the server listens."""

from dataclasses import dataclass

from vlnse.base.errors import InputError


@dataclass(frozen=True, kw_only=True)
class Ports:
    host: str
    port: int
    metrics_host: str
    metrics_port: int | None


def address_of(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def port_taken(host: str, port: int) -> InputError:
    return InputError(
        f"Cannot listen on {address_of(host, port)}: the port is already in use, or the address is not this "
        "machine's. Choose another --port or --host."
    )
