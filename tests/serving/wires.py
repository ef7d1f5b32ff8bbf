"""A TCP relay on loopback, which can be as slow as a robot's uplink, or act as an HTTP proxy."""

import socket
import threading
import time
from contextlib import contextmanager, suppress
from types import SimpleNamespace

from tests.serving.episodes import port_of


@contextmanager
def wire_to(address, bytes_per_second=None, proxy=False):
    """It leads to `address` alone. Yields its own `address`, and the `sent` bytes and the `connections`."""
    listener, sockets = socket.create_server(("127.0.0.1", 0)), []
    seen = SimpleNamespace(address=f"127.0.0.1:{listener.getsockname()[1]}", sent=0, connections=0)

    def pump(source, sink, uplink):
        with suppress(OSError):
            while data := source.recv(16384):
                sink.sendall(data)
                if uplink:
                    seen.sent += len(data)
                    time.sleep(len(data) / bytes_per_second if bytes_per_second else 0)
        for end in (source, sink):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def accept():
        with suppress(OSError):
            while True:
                sockets.append(near := listener.accept()[0])
                seen.connections += 1
                try:
                    sockets.append(far := socket.create_connection(("127.0.0.1", int(port_of(address)))))
                except ConnectionError:
                    near.close()
                    continue
                if proxy:
                    near.recv(16384)
                    near.sendall(b"HTTP/1.0 200 OK\r\n\r\n")
                for ends in ((near, far, True), (far, near, False)):
                    threading.Thread(target=pump, args=ends, daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()
    try:
        yield seen
    finally:
        for each in (listener, *sockets):
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()
