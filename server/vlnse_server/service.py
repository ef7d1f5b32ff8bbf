"""The Navigator service. It takes raw bytes, so that a malformed message gets a clear answer too."""

import logging
from typing import Any

import grpc

from vlnse.protocol.refusals import FULL, Refused, invalid
from vlnse.protocol.replies import description
from vlnse.protocol.requests import read_request
from vlnse_client import navigator_pb2 as wire
from vlnse_client.episode_id import ID_RULE, episode_id_or_new, is_episode_id
from vlnse_server.episode import Episode
from vlnse_server.inbox import check_size
from vlnse_server.journal import Journal
from vlnse_server.logs import log
from vlnse_server.replica import Replica
from vlnse_server.stream import ClientStream, StreamEnded

SERVICE: str = wire.DESCRIPTOR.services_by_name["Navigator"].full_name


def navigator(replica: Replica) -> grpc.GenericRpcHandler:
    async def describe(_: object, context: object) -> bytes:
        limits = replica.bundles.current.limits
        described = description(replica.bundles.current.loaded, limits)
        own = wire.Limits(
            max_episodes=limits.workers * limits.max_episodes,
            episode_memory_bytes=limits.workers * max(replica.bundles.episode_budget, 0),
            max_queue=limits.workers * limits.max_queue,
            max_queue_seconds=limits.max_queue_seconds,
            max_message_bytes=limits.max_message_bytes,
            idle_seconds=limits.idle_seconds,
        )
        described.limits.MergeFrom(own)
        described.workers = limits.workers
        return described.SerializeToString()

    async def navigate(_: object, context: grpc.aio.ServicerContext[bytes, bytes]) -> None:
        journal = Journal(replica, context.peer())
        stream, refusal, others = ClientStream(context), None, []
        replica.streams.add(stream)
        try:
            await (await _open_episode(replica, stream, journal)).run()
        except StreamEnded:
            pass
        except Refused as error:  # a copy, because its traceback holds the episode
            if error.cause in (*FULL, "moved", "draining", "sick"):
                # One that has outgrown this worker needs more than the last of another's room.
                others = replica.others_with_room(journal.is_replay and error.cause != "moved")
            cause = "other_worker" if others and error.cause in FULL else error.cause
            refusal = Refused(cause, str(error), error.logged)
        except Exception as error:
            log("internal_error", logging.ERROR, error, episode=journal.episode_id)
            refusal = Refused("internal", "The server failed. Its log says where.")
        finally:
            replica.streams.discard(stream)
            journal.ended(refusal)
        if refusal:
            here = wire.Ending(
                workers_with_room=others, worker=replica.worker, workers=replica.limits.workers
            )
            await stream.end(refusal, here)

    handlers: dict[str, Any] = {
        # The same on the wire as a unary call, but its request, which may be of any size, is never read.
        "Describe": grpc.stream_unary_rpc_method_handler(describe),
        "Navigate": grpc.stream_stream_rpc_method_handler(navigate),
    }
    return grpc.method_handlers_generic_handler(SERVICE, handlers)


async def _open_episode(replica: Replica, stream: ClientStream, journal: Journal) -> Episode:
    limits = replica.bundles.current.limits
    data = await stream.read(min(limits.start_seconds, limits.idle_seconds))
    check_size(len(data), limits.max_message_bytes)
    request = read_request(data, limits)
    if not request.HasField("start"):
        raise invalid("The first request on a stream must be a Start. A step cannot come before it.")
    start = request.start
    if start.episode_id and not is_episode_id(start.episode_id):
        raise invalid(ID_RULE)
    journal.episode_id = start.episode_id = start.episode_id or episode_id_or_new(None)
    return Episode(replica, stream, start, journal)
