"""Decoding and encoding pictures, in batches, on threads that give way to everything else."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from vlnse.base.arrays import Floats
from vlnse.base.errors import InputError
from vlnse.base.machine import usable_cores
from vlnse.pictures.decoding import Picture
from vlnse.pictures.projection import HEIGHT, WIDTH
from vlnse.pictures.spec import Pixels
from vlnse.protocol.pictures import Sent
from vlnse.protocol.refusals import invalid
from vlnse_server.bundles import Served
from vlnse_server.metrics import Metrics
from vlnse_server.priority import PICTURE_NICENESS, nice_pool
from vlnse_server.scheduler import Lane

BATCH_MILLISECONDS, BATCH_VIEWS = 800, 8  # a batch for the encoder stays within both


class PictureLanes:
    def __init__(self, metrics: Metrics, max_pixels: int) -> None:
        self._max_pixels = max_pixels
        self._checker = ThreadPoolExecutor(1, "header")  # so that a refusal waits behind no decoding
        self._decoders = nice_pool(usable_cores(), "decoder", PICTURE_NICENESS)
        decoder, encoder = (nice_pool(1, name, PICTURE_NICENESS) for name in ("decode", "encode"))
        # A batch decodes no more pixels than the largest picture has, which bounds the memory.
        self.decodes = Lane("decode", self._decode, decoder, max_pixels, metrics)
        self.encodes = Lane("encode", _encode, encoder, BATCH_MILLISECONDS, metrics)

    async def features(self, served: Served, sent: list[Sent]) -> list[Floats]:
        """(D,) for each view of each picture, in order."""
        pictures = await asyncio.get_running_loop().run_in_executor(self._checker, self._check, sent)
        decoding = (
            self.decodes.submit(
                served, (each, picture), picture.width * picture.height + each.count * WIDTH * HEIGHT
            )
            for each, picture in zip(sent, pictures, strict=True)
            if each.count
        )
        views: list[Pixels] = []
        for result, _ in await asyncio.gather(*decoding):
            if isinstance(result, str):
                raise invalid(result)
            views += result
        assert served.encoder
        cost = max(int(1000 * served.encoder.seconds_per_view), BATCH_MILLISECONDS // BATCH_VIEWS)
        encoded = await asyncio.gather(*(self.encodes.submit(served, view, cost) for view in views))
        return [features for features, _ in encoded]

    def _check(self, sent: list[Sent]) -> list[Picture]:
        try:
            return [each.read(self._max_pixels) for each in sent]
        except InputError as error:
            raise invalid(str(error)) from None

    def _decode(self, served: Served, batch: list[tuple[Sent, Picture]]) -> list[list[Pixels] | str]:
        """Each picture's views, or why it is refused: one robot's damaged file must not fail the batch."""
        assert served.encoder
        preprocessing = served.encoder.spec.preprocessing

        def decode(each: Sent, picture: Picture) -> list[Pixels] | str:
            try:
                return each.cut(picture, preprocessing)
            except InputError as error:
                return str(error)

        return list(self._decoders.map(lambda job: decode(*job), batch))


def _encode(served: Served, views: list[Pixels]) -> list[Floats]:
    assert served.encoder
    return list(served.encoder.encode(np.stack(views)))
