"""A loaded bundle: what its work and its episodes cost, and whether it still computes what it should."""

import time
from dataclasses import replace
from typing import Any

import numpy as np

from vlnse.base.arrays import Floats
from vlnse.base.machine import usable_cores
from vlnse.bundle.scripts import varied_scripts
from vlnse.bundle.self_check import TOLERANCE, play, worst_errors
from vlnse.ensemble.action_space import ActionSpace
from vlnse.ensemble.engine import USUAL_LENGTH, EpisodeState, Outcome, Work, size_class
from vlnse.ensemble.topological_map import MAX_NODES
from vlnse.pictures.spec import sample_views
from vlnse.protocol.limits import SMALL_REQUEST_BYTES, WINDOW_BYTES, Limits
from vlnse.protocol.sources import LoadedEnsemble
from vlnse.world.observation import VIEWS
from vlnse_server.admission import GpuTables, Reservation
from vlnse_server.memory import MB, free_gpu_bytes
from vlnse_server.policy import Workload

STEP_BATCH, START_BATCH, ENCODE_BATCH = 32, 320, 4  # the most steps, tokens and views, however quick they are
WAITING_VIEWS = 96  # between decoding and encoding

STREAM_BYTES = WINDOW_BYTES + SMALL_REQUEST_BYTES + 48 * 1024  # with gRPC's and Python's own objects
VIEW_BYTES = 16 * MB  # the encoder's activations
PIXEL_BYTES = 10  # while a picture is decoded, converted and cut
CUTTING_PIXELS = 1_000_000  # cutting views takes as much memory as decoding this many more
USUAL_CANDIDATES = 8
GPU_SHARE = 0.8  # of what is free on the GPU, for episodes' tables


class ServedBundle:
    def __init__(self, loaded: LoadedEnsemble, limits: Limits, gpu: int = 0) -> None:
        self.loaded, self.id, self.ensemble, spec = loaded, loaded.id, loaded.ensemble, loaded.spec
        self.episodes = 0
        self.sick = False  # whether it failed its last self-check
        picture_limits = replace(limits, max_message_bytes=limits.max_picture_message_bytes)
        self.limits = picture_limits if loaded.encoder else limits

        cores, parts = usable_cores(), len(self.ensemble.runtimes)
        side_by_side = min(cores, parts)
        # By Ensemble.size_class. A map or history of twice the length takes up to four times the memory.
        longest = MAX_NODES if spec.keeps_map else limits.max_steps if self.ensemble.keeps_history else 1
        self.steps = [
            Workload("step", parts, cores / side_by_side, max(1, STEP_BATCH // 4**size))
            for size in range(1 + size_class(longest))
        ]
        self.starts = Workload("start", parts, cores / side_by_side, START_BATCH)
        self.decodes = Workload("decode", 1, 1, limits.max_picture_pixels + CUTTING_PIXELS)
        self.encodes = Workload("encode", 1, cores, ENCODE_BATCH)
        self.checks = Workload("start", 1, cores, START_BATCH)
        self._script = varied_scripts(spec)[0]
        self._checked_results = self._play_check()

        probe = self.ensemble.tokenize("go on . " * 10, truncate=True)
        began = time.monotonic()
        [state] = self.ensemble.start([probe])
        self._started_at = time.monotonic()
        self._start_seconds, self._start_tokens = self._started_at - began, float(probe.length)
        self.starts.measure(probe.length, self._start_seconds * side_by_side / parts)
        footprint = self.ensemble.footprint(state)
        self.bytes_per_token, self.state_bytes = footprint.memory // probe.length, footprint.state
        # An episode's two states hold three observations between them.
        views = USUAL_CANDIDATES + VIEWS * spec.needs_panorama
        self.observation_bytes = 3 * (4 * spec.features.width * views + spec.part_bytes)

        # A usual batch pads and copies its episodes' memory of the text. In one of large maps or long
        # histories, which has few episodes, attention takes more than that.
        text_bytes = self.bytes_per_token * max(member.max_tokens for member in spec.members)
        batch_bytes = STEP_BATCH * (text_bytes + spec.part_bytes)
        for size, workload in enumerate(self.steps[1:], 1):
            part = self.ensemble.activation_bytes(state, USUAL_LENGTH << size) + text_bytes // parts
            batch_bytes = max(batch_bytes, side_by_side * workload.max_size * part)
        self.nbytes = loaded.weight_bytes + batch_bytes + self.unused_bytes(0, 0)
        if loaded.encoder:
            width, height = loaded.encoder.spec.preprocessing.crop
            self.nbytes += WAITING_VIEWS * 3 * width * height
        self.tables = GpuTables()
        if self.ensemble.on_device and (free := free_gpu_bytes(gpu)) is not None:
            self.tables.limit = GPU_SHARE * free / limits.gpu_sharers - batch_bytes

    @property
    def described(self) -> dict[str, Any]:
        """For the log."""
        return {
            "bundle": self.id,
            "members": len(self.loaded.spec.members),
            "provider": self.ensemble.provider,
            "calibrated": self.loaded.spec.calibration is not None,
        }

    @property
    def seconds_per_token(self) -> float:
        """The pace at which the queue of starts has lately moved, with the steps that ran in between."""
        return self._start_seconds / self._start_tokens

    def note_start(self, tokens: int, queued_at: float) -> None:
        since, self._started_at = max(queued_at, self._started_at), time.monotonic()
        seconds = min(self._started_at - since, 3 * self._start_seconds)  # one pause must not shut the door
        self._start_seconds = 0.97 * self._start_seconds + seconds
        self._start_tokens = 0.97 * self._start_tokens + tokens

    def step_work(self, steps: list[tuple[EpisodeState, ActionSpace]]) -> Work[Outcome]:
        return self.ensemble.step_work(*zip(*steps, strict=True))

    def unused_bytes(self, pixels: int, views: int) -> int:
        """What is kept for pictures beyond those being decoded and encoded now."""
        if self.loaded.encoder is None:
            return 0
        return PIXEL_BYTES * (self.decodes.max_size - pixels) + VIEW_BYTES * (ENCODE_BATCH - views)

    def reservation(self, tokens: int, replay: bool) -> Reservation:
        host, gpu = self.charge(tokens * self.bytes_per_token + 2 * self.state_bytes, 0)
        return Reservation(host, tokens * self.seconds_per_token, replay, gpu, self.tables)

    def charge(self, tensors: int, observations: int) -> tuple[int, int]:
        """An episode's bytes in main memory and on the GPU. Room for usual observations is always kept."""
        host = STREAM_BYTES + max(observations, self.observation_bytes)
        return (host, tensors) if self.ensemble.on_device else (host + tensors, 0)

    def check_work(self, askers: list[None]) -> Work[bool]:
        """The self-check. One run answers all who have asked."""
        return Work([self._is_sound], lambda verdict: verdict * len(askers))

    def _is_sound(self) -> bool:
        try:
            pairs = zip(self._play_check(), self._checked_results, strict=True)
            return all(worst_errors([found], [expected]).max() <= TOLERANCE for found, expected in pairs)
        except Exception:
            return False

    def _play_check(self) -> list[Floats]:
        [results] = play(self.ensemble, [self._script])
        if encoder := self.loaded.encoder:
            results.append(encoder.encode(np.stack([encoder.spec.preprocessing.prepare(*sample_views(1))])))
        return results
