"""Weights that take up memory only while they are in use."""

import mmap
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from torch import nn


class ParkedWeights:
    """Moves a model's parameters to a nameless file in `folder`, and maps them back.

    A use reads only the pages that it needs (a step never touches the text encoder's), and from the
    system's cache while that has room. That is far quicker than loading the member again.
    """

    def __init__(self, model: nn.Module, folder: Path):
        self._parameters = list(model.parameters())
        places = []
        with tempfile.TemporaryFile(dir=folder) as file:
            for parameter in self._parameters:
                file.write(bytes(-file.tell() % 64))  # aligned for vector instructions
                places.append(file.tell())
                file.write(np.ascontiguousarray(parameter.detach().numpy()).data)
            file.flush()
            self._map = mmap.mmap(file.fileno(), 0)
        self._mapped = [
            torch.frombuffer(self._map, dtype=each.dtype, count=each.numel(), offset=place).view(each.shape)
            for each, place in zip(self._parameters, places, strict=True)
        ]
        self._point_at(torch.device("cpu"))

    @contextmanager
    def in_use(self, device: torch.device) -> Iterator[None]:
        self._point_at(device)
        try:
            yield
        finally:
            self._point_at(torch.device("cpu"))
            self._map.madvise(mmap.MADV_DONTNEED)

    def _point_at(self, device: torch.device) -> None:
        for parameter, mapped in zip(self._parameters, self._mapped, strict=True):
            parameter.data = mapped.to(device)
