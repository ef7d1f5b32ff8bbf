"""From a step's pictures to their features, through the scheduler."""

import asyncio
from collections.abc import Hashable

from vlnse.base.arrays import Floats
from vlnse.base.errors import InputError
from vlnse.pictures.decoding import Picture
from vlnse.protocol.pictures import SentPicture
from vlnse.protocol.refusals import invalid
from vlnse.protocol.surroundings import Surroundings
from vlnse_server.allowance import Allowance
from vlnse_server.runner import Runner
from vlnse_server.scheduler import Job
from vlnse_server.served import CUTTING_PIXELS, ENCODE_BATCH, WAITING_VIEWS, ServedEnsemble


class PicturePipeline:
    def __init__(self, runner: Runner, max_pixels: int) -> None:
        self._runner, self._max_pixels = runner, max_pixels
        self._views = Allowance(lambda: WAITING_VIEWS)

    async def sense(self, bundle: ServedEnsemble, episode: Hashable, surroundings: Surroundings) -> None:
        """A ring's depths take about as much memory as a full batch of views."""
        refusal, _ = await self._runner.run(
            Job(bundle.senses, episode, ENCODE_BATCH, surroundings, alone=True)
        )
        if refusal:
            raise refusal

    async def features(
        self, bundle: ServedEnsemble, episode: Hashable, sent: list[SentPicture]
    ) -> list[Floats]:
        """(D,) for each view of each picture, in order."""
        tasks: list[asyncio.Task[list[Floats]]] = []
        try:
            # Not through the scheduler, so that a refusal waits behind no decoding.
            pictures = await asyncio.to_thread(lambda: [each.read(self._max_pixels) for each in sent])
            for each, picture in zip(sent, pictures, strict=True):
                if count := each.count:
                    await self._views.take(count)
                    tasks.append(asyncio.create_task(self._features(bundle, episode, each, picture)))
                    tasks[-1].add_done_callback(lambda _, count=count: self._views.give_back(count))  # type: ignore[misc]
            return [row for task in tasks for row in await task]
        except InputError as error:
            raise invalid(str(error)) from None
        finally:
            for task in tasks:
                if not task.cancel() and not task.cancelled():
                    task.exception()  # only the first failure is reported

    async def _features(
        self, bundle: ServedEnsemble, episode: Hashable, sent: SentPicture, picture: Picture
    ) -> list[Floats]:
        run, pixels = self._runner.run, picture.width * picture.height + CUTTING_PIXELS
        views, _ = await run(Job(bundle.decodes, episode, pixels, (sent, picture), alone=True))
        if isinstance(views, str):
            raise invalid(views)
        encoding = (run(Job(bundle.encodes, episode, 1, view)) for view in views)
        return [features for features, _ in await asyncio.gather(*encoding)]
