"""Who may connect: TLS, mutual TLS and bearer tokens."""

import logging
import os
import ssl
from collections.abc import Awaitable, Callable
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Any

import grpc

from vlnse.base.errors import InputError
from vlnse.protocol.refusals import Refused
from vlnse_client import UsageError
from vlnse_client import navigator_pb2 as wire
from vlnse_client.security import find_tokens, is_loopback, switch_position, switched_on, token_lines
from vlnse_server.callers import Caller, read_callers
from vlnse_server.logs import log
from vlnse_server.stream import ClientStream, header

ANYONE = Caller()  # on a server that asks for no token
NO_TOKEN = "The bearer token is missing or wrong."


class Security:
    def __init__(self, pems: tuple[Path, Path, Path | None] | None, token_file: Path | None) -> None:
        """`pems` are the certificate, its key, and the clients' authority."""
        self._pems, self._token_file = pems, token_file
        self.mutual = bool(pems and pems[2])
        self.credentials: grpc.ServerCredentials | None = None
        self._renewed: grpc.ServerCertificateConfiguration | None = None
        if pems:  # gRPC asks at each handshake whether there is a new certificate
            self.credentials = grpc.dynamic_ssl_server_credentials(
                _certificate(*pems), self._take_renewed, require_client_authentication=self.mutual
            )
        self._accept(self._read_callers())
        self.asks_for_token = bool(self._callers)

    def caller(self, stream: ClientStream) -> Caller:
        if not self.asks_for_token:
            return ANYONE
        if caller := self.holder(stream.header("authorization")):
            return caller
        raise Refused("unauthenticated", NO_TOKEN)

    def holder(self, authorization: str) -> Caller | None:
        return self._callers.get(_digest(authorization))

    def reread(self, quietly: bool = False) -> None:
        """A faulty file changes nothing, except that a token which it no longer lists is revoked."""
        faults = []
        try:
            self._renewed = _certificate(*self._pems) if self._pems else None
        except (InputError, OSError) as error:
            faults.append(str(error))
        if self._token_file:
            try:
                self._accept(self._read_callers())
            except InputError as error:
                faults.append(str(error))
                with suppress(UsageError):
                    listed = {
                        _digest(f"Bearer {line.split()[0]}")
                        for line in token_lines(self._token_file).values()
                    }
                    self._accept({key: each for key, each in self._callers.items() if key in listed})
        if faults or ((self._pems or self._token_file) and not quietly):
            level = logging.ERROR if faults else logging.INFO
            log("security_reread", level, tokens=len(self._callers), reason=" ".join(faults) or None)

    def _read_callers(self) -> dict[bytes, Caller]:
        try:
            callers = read_callers(find_tokens(None, self._token_file), str(self._token_file))
        except UsageError as error:
            raise InputError(str(error)) from None
        if not self._token_file and any(switch_position(token) is not None for token in callers):
            raise InputError(
                "VLNSE_TOKEN is the secret itself, not a switch. Give a long random one, or unset it."
            )
        return {_digest(f"Bearer {token}"): caller for token, caller in callers.items()}

    def _accept(self, callers: dict[bytes, Caller]) -> None:
        self._callers, self.clients = callers, {each.name for each in callers.values()}

    def _take_renewed(self) -> Any:
        renewed, self._renewed = self._renewed, None
        return renewed


def _digest(authorization: str) -> bytes:
    """Tokens are looked up by this, so that the time taken says nothing of them."""
    return sha256(authorization.encode(errors="replace")).digest()


def configure_security(
    host: str,
    cert: Path | None,
    key: Path | None,
    client_ca: Path | None,
    token_file: Path | None,
    insecure: bool,
) -> Security:
    try:
        wants_tls = switched_on("VLNSE_TLS")
    except UsageError as error:
        raise InputError(str(error)) from None
    security = Security((cert, key, client_ca) if cert and key else None, token_file)
    tokens, credentials = security.asks_for_token, security.credentials
    for name, given in {
        "TOKEN": tokens,
        "TOKEN_FILE": tokens,
        "CLIENT_CA": client_ca,
        "TLS_CERT": cert,
    }.items():
        if os.environ.get(f"VLNSE_{name}") == "" and not given:  # as when a secret could not be read
            raise InputError(f"VLNSE_{name} is empty. Give it a value, or unset it to serve without it.")
    if not credentials and (cert or key or client_ca):
        raise InputError("TLS needs both --tls-cert and --tls-key.")
    if wants_tls and not credentials:
        raise InputError(
            "VLNSE_TLS asks for TLS, which needs --tls-cert and --tls-key. Give them, or unset it."
        )
    if not (insecure or is_loopback(host)):
        if not (tokens or client_ca):
            raise InputError(
                f"Anyone who can reach {host} could use this server, because it has no authentication. Give "
                "--tls-cert and --tls-key, with --token-file, VLNSE_TOKEN or --client-ca; or pass --insecure."
            )
        if credentials is None:
            raise InputError(
                "Without TLS the token would cross the network in plain text. Give --tls-cert and --tls-key, "
                "or pass --insecure."
            )
    return security


def _certificate(cert: Path, key: Path, client_ca: Path | None) -> grpc.ServerCertificateConfiguration:
    pair, roots = (key.read_bytes(), cert.read_bytes()), client_ca.read_bytes() if client_ca else None
    # gRPC would report bad files only as a failure to bind.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(cert, key, password="")
    except ssl.SSLError:
        raise InputError(f"{cert} and {key} are not a PEM certificate and its unencrypted key.") from None
    try:
        if client_ca:
            context.load_verify_locations(client_ca)
    except ssl.SSLError:
        raise InputError(f"{client_ca} holds no PEM certificate.") from None
    return grpc.ssl_server_certificate_configuration([pair], roots)


class TokenGate(grpc.aio.ServerInterceptor):
    """Guards every call but health checks, since probes carry no token."""

    def __init__(self, security: Security, on_refusal: Callable[[Refused], None]) -> None:
        self._security, self._on_refusal = security, on_refusal

    async def intercept_service(
        self, continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]], details: Any
    ) -> Any:
        given = header(details.invocation_metadata, "authorization")
        if details.method.startswith("/grpc.health.v1.Health/") or self._security.holder(given):
            return await continuation(details)
        self._on_refusal(Refused("unauthenticated", NO_TOKEN))
        return grpc.stream_stream_rpc_method_handler(_refuse)


async def _refuse(_: object, context: grpc.aio.ServicerContext[bytes, bytes]) -> None:
    message = f"{NO_TOKEN} Set VLNSE_TOKEN, or pass token=."
    await ClientStream(context).end(Refused("unauthenticated", message), wire.Ending())
