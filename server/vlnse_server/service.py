"""The Navigator service. It takes raw bytes, so that a malformed message gets a clear answer too."""

import logging
from typing import Any

import grpc

from vlnse.protocol.refusals import Refused, invalid
from vlnse.protocol.replies import description
from vlnse.protocol.requests import read_request
from vlnse_client import navigator_pb2 as wire
from vlnse_server.episode import Episode
from vlnse_server.logs import log
from vlnse_server.peer import Peer
from vlnse_server.refusals import STATUS
from vlnse_server.replica import Replica

SERVICE: str = wire.DESCRIPTOR.services_by_name["Navigator"].full_name


def navigator(replica: Replica) -> grpc.GenericRpcHandler:
    async def describe(_: bytes, context: object) -> bytes:
        limits, described = replica.limits, description(replica.bundles.current.loaded, replica.limits)
        own = wire.Limits(
            max_episodes=limits.max_episodes,
            episode_memory_bytes=max(replica.bundles.episode_budget, 0),
            max_queue=limits.max_queue,
            max_queue_seconds=limits.max_queue_seconds,
            max_message_bytes=limits.max_message_bytes,
            idle_seconds=limits.idle_seconds,
        )
        described.limits.MergeFrom(own)
        return described.SerializeToString()

    async def navigate(_: object, context: grpc.aio.ServicerContext[bytes, bytes]) -> None:
        peer = Peer(context)
        replica.peers.add(peer)
        try:
            await _converse(replica, peer)
            return
        except Refused as error:
            cause, message = error.cause, str(error)
        except Exception as error:
            log("internal_error", logging.ERROR, error)
            cause, message = "internal", "The server failed. Its log says where."
        finally:
            replica.peers.discard(peer)
        replica.note(cause)
        context.set_code(STATUS[cause])
        context.set_details(message)

    handlers: dict[str, Any] = {
        "Describe": grpc.unary_unary_rpc_method_handler(describe),
        "Navigate": grpc.stream_stream_rpc_method_handler(navigate),
    }
    return grpc.method_handlers_generic_handler(SERVICE, handlers)


async def _converse(replica: Replica, peer: Peer) -> None:
    data = await peer.exchange(None, min(replica.limits.start_seconds, replica.limits.idle_seconds))
    if data is None:
        return
    request = read_request(data)
    if not request.HasField("start"):
        raise invalid("The first request on a stream must be a Start. A step cannot come before it.")
    await Episode(replica, peer, request.start).run()
