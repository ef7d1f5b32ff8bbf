"""Where the server listens."""

import errno
import socket
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from vlnse.base.errors import InputError
from vlnse_client.security import switch_position

EVERYWHERE = ("::", "0.0.0.0")
_LOCK = "vlnse-server"  # the first word of a lock's name


@dataclass(frozen=True, kw_only=True)
class Ports:
    host: str
    port: int
    metrics_host: str
    metrics_port: int | None

    def __post_init__(self) -> None:
        # To the system, "" and "0" mean every address. To a person, they mean none.
        for option, host in (("--host", self.host), ("--metrics-host", self.metrics_host)):
            if switch_position(host) is not None:
                raise InputError(f"{option} takes an address, such as 127.0.0.1, not {host!r}.")


def address_of(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def port_taken(host: str, port: int) -> InputError:
    return InputError(
        f"Cannot listen on {address_of(host, port)}: the port is already in use, or the address is not this "
        "machine's. Choose another --port or --host."
    )


def check_free(ports: Ports) -> tuple[list[str], int]:
    """The addresses at which gRPC would listen, and the port. gRPC itself is content with any one of them."""
    hosts, port = [], ports.port
    try:
        found = {str(each[4][0]) for each in socket.getaddrinfo(ports.host, port, type=socket.SOCK_STREAM)}
    except (OSError, UnicodeError):
        found = set()
    for host in sorted(EVERYWHERE if found & set(EVERYWHERE) else found):  # to gRPC, either means both
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        mapped = host.startswith("::ffff:")
        try:
            with socket.create_server((host, port), family=family, dualstack_ipv6=mapped) as probe:
                port = probe.getsockname()[1]
            hosts.append(host.removeprefix("::ffff:"))
        except OSError as error:
            if error.errno == errno.EADDRINUSE:  # with any other, this machine lacks the address or IPv6
                raise port_taken(ports.host, ports.port) from None
    if not hosts or _is_locked(hosts, port):
        raise port_taken(ports.host, ports.port)
    return hosts, port


def claim(ports: Ports) -> tuple[int, socket.socket]:
    """The port, and a lock on it that lasts until the socket is closed or this process ends.

    Workers share their port through SO_REUSEPORT, which would let another server's workers in as well. The
    lock is for the moments in which none of ours listens.
    """
    (hosts, port), lock = check_free(ports), socket.socket(socket.AF_UNIX)
    try:
        lock.bind(f"\0{_LOCK} {hosts[0]} {port}")  # the leading zero keeps it off the disk
    except OSError:
        lock.close()
        raise port_taken(ports.host, ports.port) from None
    return port, lock


def _is_locked(hosts: list[str], port: int) -> bool:
    with suppress(OSError):
        for line in Path("/proc/net/unix").read_text(errors="replace").splitlines():
            host, _, locked = line.partition(f" @{_LOCK} ")[2].partition(" ")
            if locked == str(port) and (host in (*hosts, *EVERYWHERE) or hosts[0] in EVERYWHERE):
                return True
    return False
