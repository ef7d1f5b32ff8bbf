"""One serving process, from loading to its exit: the whole server, or one of its workers."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import NoReturn

import uvloop

from vlnse.base.errors import InputError
from vlnse.protocol.limits import Limits
from vlnse.protocol.sources import Source
from vlnse.runtimes.ort import silence_log
from vlnse.runtimes.shared_weights import share_weights
from vlnse_client.tuning import tune_for_messages
from vlnse_server.bundles import BundleFolder
from vlnse_server.logs import flush_logs
from vlnse_server.ports import Ports
from vlnse_server.recording import Recording
from vlnse_server.replica import Replica
from vlnse_server.security import Security
from vlnse_server.server import Server
from vlnse_server.workers.link import Link
from vlnse_server.workers.shares import Share


def launch(
    served: BundleFolder | Mapping[str, Source],
    limits: Limits,
    ports: Ports,
    security: Security,
    recording: Recording | None,
    share: Share | None,
    early_reloads: list[int],
) -> None:
    """`early_reloads` gathers each SIGHUP that comes while it loads."""
    silence_log()
    tune_for_messages()
    link = Link(share) if share else None
    if share and share.weights:
        share_weights(Path(share.weights))

    async def serve(replica: Replica) -> NoReturn:
        await Server(replica, ports, link).run(reload_at_once=bool(early_reloads))
        _exit(0)

    try:
        own = share.of(limits) if share else limits
        replica = Replica(served, own, security, recording, share.index if share else 0)
        uvloop.run(serve(replica))  # asyncio's own loop costs a tenth of a small model's step more
    except (InputError, OSError) as error:
        if not link:
            raise
        link.send(error=str(error))  # the supervisor says it once, for them all
        _exit(1)


def _exit(status: int) -> NoReturn:
    flush_logs()
    os._exit(status)  # an orderly exit would wait for a hung batch, or a reload
