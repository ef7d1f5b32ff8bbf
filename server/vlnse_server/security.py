"""Who may connect: TLS, mutual TLS and bearer tokens."""

import hmac
import os
import ssl
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import grpc

from vlnse.base.errors import InputError
from vlnse.protocol.refusals import Refused
from vlnse_client import UsageError
from vlnse_client import navigator_pb2 as wire
from vlnse_client.security import find_tokens, is_loopback, switch_position, switched_on
from vlnse_server.stream import ClientStream


@dataclass(frozen=True)
class Security:
    credentials: grpc.ServerCredentials | None
    mutual: bool
    tokens: list[str] = field(repr=False)


def configure_security(
    host: str,
    cert: Path | None,
    key: Path | None,
    client_ca: Path | None,
    token_file: Path | None,
    insecure: bool,
) -> Security:
    try:
        tokens, wants_tls = find_tokens(None, token_file), switched_on("VLNSE_TLS")
    except UsageError as error:
        raise InputError(str(error)) from None
    if tokens and not token_file and switch_position(tokens[0]) is not None:
        raise InputError(
            "VLNSE_TOKEN is the secret itself, not a switch. Give a long random one, or unset it."
        )
    for name, given in {
        "TOKEN": tokens,
        "TOKEN_FILE": tokens,
        "CLIENT_CA": client_ca,
        "TLS_CERT": cert,
    }.items():
        if os.environ.get(f"VLNSE_{name}") == "" and not given:  # as when a secret could not be read
            raise InputError(f"VLNSE_{name} is empty. Give it a value, or unset it to serve without it.")
    credentials = None
    if cert and key:
        credentials = _credentials(cert, key, client_ca)
    elif cert or key or client_ca:
        raise InputError("TLS needs both --tls-cert and --tls-key.")
    elif wants_tls:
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
    return Security(credentials, client_ca is not None, tokens)


def _credentials(cert: Path, key: Path, client_ca: Path | None) -> grpc.ServerCredentials:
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
    return grpc.ssl_server_credentials([pair], roots, require_client_auth=roots is not None)


class TokenGate(grpc.aio.ServerInterceptor):
    """Guards every call but health checks, since probes carry no token."""

    def __init__(self, tokens: list[str], on_refusal: Callable[[Refused], None]) -> None:
        self._accepted = [f"Bearer {token}".encode() for token in tokens]
        self._on_refusal = on_refusal

    async def intercept_service(
        self, continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]], details: Any
    ) -> Any:
        given = dict(details.invocation_metadata).get("authorization", "").encode(errors="replace")
        if details.method.startswith("/grpc.health.v1.Health/") or any(
            hmac.compare_digest(given, accepted) for accepted in self._accepted
        ):
            return await continuation(details)
        self._on_refusal(Refused("unauthenticated", "The bearer token is missing or wrong."))
        return grpc.stream_stream_rpc_method_handler(_refuse)


async def _refuse(_: object, context: grpc.aio.ServicerContext[bytes, bytes]) -> None:
    message = "The bearer token is missing or wrong. Set VLNSE_TOKEN, or pass token=."
    await ClientStream(context).end(Refused("unauthenticated", message), wire.Ending())
