"""One Understand call. It takes an episode's place, and is one job for the scheduler."""

import time

from vlnse.protocol.errands import Question
from vlnse_client import navigator_pb2 as wire
from vlnse_server.journal import Journal
from vlnse_server.replica import Replica
from vlnse_server.scheduler import Job
from vlnse_server.served import ServedBundle
from vlnse_server.stream import ClientStream


async def understand(
    replica: Replica,
    bundle: ServedBundle,
    question: Question,
    wait: bool,
    stream: ClientStream,
    journal: Journal,
) -> wire.Understanding:
    async def answer() -> wire.Understanding:
        found: wire.Understanding = (
            await replica.runner.run(Job(bundle.questions, journal.client, 1, question))
        )[0]
        return found

    async with replica.one_call(bundle, bundle.question_reservation(), stream, wait):
        began = time.monotonic()
        bundle.metrics.episodes["understand"].inc()
        understanding = await replica.unless_sick(bundle, answer)
        bundle.question_pace.note(1, began)
    journal.understood(understanding)
    return understanding
