"""Workers share their port through SO_REUSEPORT, which would let another server's workers in as well."""

import socket

from vlnse_server.ports import Ports, port_taken


def claim(ports: Ports) -> tuple[int, socket.socket]:
    """The port, and a lock on it that lasts until the socket is closed or this process ends."""
    lock = socket.socket(socket.AF_UNIX)
    try:
        family, *_, address = socket.getaddrinfo(ports.host, ports.port, type=socket.SOCK_STREAM)[0]
        with socket.create_server(address, family=family) as probe:  # it fails where anything listens
            host, port = probe.getsockname()[:2]
            # For the moments in which none of our workers listens. The leading zero keeps it off the disk.
            lock.bind(f"\0vlnse-server {host} {port}")
    except OSError:
        lock.close()
        raise port_taken(ports.host, ports.port) from None
    return port, lock
