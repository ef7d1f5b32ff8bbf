"""A loaded bundle: what its work and its episodes cost, and whether it still computes what it should."""

import time
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from vlnse.base.arrays import Floats
from vlnse.base.errors import InputError
from vlnse.base.gpus import free_gpu_bytes
from vlnse.base.machine import usable_cores
from vlnse.bundle.batch_sizes import BatchSizes, measure_batches, warm_up
from vlnse.bundle.scripts import varied_scripts
from vlnse.bundle.self_check import TOLERANCE, play, worst_errors
from vlnse.bundle.text_encoder import REMEMBERED
from vlnse.ensemble.engine import USUAL_LENGTH, Work, size_class
from vlnse.ensemble.topological_map import MAX_NODES
from vlnse.pictures.decoding import Picture
from vlnse.pictures.depth import sample_depths
from vlnse.pictures.spec import PictureEncoder, Pixels, sample_views
from vlnse.planning.routes import BEAM, Route
from vlnse.protocol.errands import Question
from vlnse.protocol.limits import SMALL_REQUEST_BYTES, WINDOW_BYTES, Limits
from vlnse.protocol.navigation import step_work
from vlnse.protocol.pictures import SentPicture
from vlnse.protocol.plans import Planning
from vlnse.protocol.refusals import Refused
from vlnse.protocol.sources import Contents, Loaded, LoadedEnsemble, NoMembers
from vlnse.protocol.surroundings import Surroundings
from vlnse.world.observation import VIEWS
from vlnse_client import navigator_pb2 as wire
from vlnse_server.admission import GpuTables, Reservation
from vlnse_server.memory import MB
from vlnse_server.metrics import Metrics
from vlnse_server.scheduler import Workload

# The most steps, tokens and views, however quick they are. A GPU may measure more of the first two.
CPU_BATCHES, ENCODE_BATCH = BatchSizes(steps=32, tokens=320), 4
WAITING_VIEWS = 96  # between decoding and encoding

STREAM_BYTES = WINDOW_BYTES + SMALL_REQUEST_BYTES + 48 * 1024  # with gRPC's and Python's own objects
VIEW_BYTES = 16 * MB  # the encoder's activations
PIXEL_BYTES = 10  # while a picture is decoded, converted and cut
CUTTING_PIXELS = 1_000_000  # cutting views takes as much memory as decoding this many more
USUAL_CANDIDATES = 8
GPU_SHARE = 0.8  # of what is free on the GPU, for episodes' tables
MEMBER_BYTES = 4 * MB  # beyond its weights: ONNX Runtime's sessions and threads
STARTS_A_PLAN = 30  # about what a plan costs, until some have been timed
# Plans whose routes are being ranked, and each one's activations.
SPEAKERS_AT_ONCE, SPEAKER_BYTES = 2, 32 * MB
QUESTION_SECONDS = 0.05  # about what an Understand call takes, until some have been timed
QUESTION_BYTES, VECTOR_BYTES = 32 * MB, 4096  # while one runs, and for each text that a model remembers
TOKEN_BYTES = 256  # for each token of a vocabulary


class Cost(NamedTuple):
    """A bundle's memory. It outlives the bundle, whose memory counts until it is really gone."""

    contents: Contents
    overhead_bytes: int
    batch_bytes: int  # while its work runs


class Pace:
    """How fast a queue of starts or plans has lately moved, with the steps that ran in between."""

    def __init__(self, seconds: float, size: float) -> None:
        self._seconds, self._size, self._moved_at = seconds, size, time.monotonic()

    @property
    def seconds_each(self) -> float:
        """For a token or a plan."""
        return self._seconds / self._size

    def note(self, size: int, queued_at: float) -> None:
        since, self._moved_at = max(queued_at, self._moved_at), time.monotonic()
        seconds = min(self._moved_at - since, 3 * self._seconds)  # one pause must not shut the door
        self._seconds, self._size = 0.97 * self._seconds + seconds, 0.97 * self._size + size


class ServedBundle:
    """This by itself is a site that has no members."""

    longest_text_bytes = 0

    def __init__(self, model: str, loaded: Loaded, limits: Limits, metrics: Metrics) -> None:
        self.model, self.metrics, self.loaded, self.id = model, metrics.of(model), loaded, loaded.id
        self.episodes = 0
        self.sick = False  # whether it failed its last self-check
        picture_limits = replace(limits, max_message_bytes=limits.max_picture_message_bytes)
        self.limits = picture_limits if loaded.encoder else limits
        self.tables = GpuTables()
        self.checks = Workload("start", 1, usable_cores(), CPU_BATCHES.tokens, self._check_work)
        self.questions = Workload("plan", 1, usable_cores(), 1, _question_work)
        self.question_pace = Pace(QUESTION_SECONDS, 1)
        models = loaded.site.models if loaded.site else []
        overhead = sum(
            MEMBER_BYTES + TOKEN_BYTES * each.tokens + REMEMBERED * VECTOR_BYTES for each in models
        )
        self.cost = Cost(loaded.contents, overhead, QUESTION_BYTES * bool(models))

    @property
    def with_members(self) -> "ServedEnsemble":
        if not isinstance(self, ServedEnsemble):
            raise NoMembers
        return self

    @property
    def described(self) -> dict[str, Any]:
        """For the log."""
        spec = self.loaded.spec if isinstance(self.loaded, LoadedEnsemble) else None
        return {
            "model": self.model,
            "bundle": self.id,
            "members": len(spec.members) if spec else 0,
            "provider": self.loaded.provider,
            "calibrated": bool(spec and spec.calibration),
        }

    def question_reservation(self) -> Reservation:
        return Reservation(STREAM_BYTES, self.question_pace.seconds_each, False, 0, self.tables)

    def largest_reservation(self, replay: bool) -> Reservation:
        return self.question_reservation()

    def _check_work(self, askers: list[None]) -> Work[bool]:
        """The self-check. One run answers all who have asked."""

        def is_sound() -> bool:
            try:
                return all(error <= TOLERANCE for error in self._check_errors())
            except Exception:
                return False

        return Work([is_sound], lambda verdict: verdict * len(askers))

    def _check_errors(self) -> list[float]:
        return [each.error() for each in self.loaded.site.models] if self.loaded.site else []


class ServedEnsemble(ServedBundle):
    loaded: LoadedEnsemble

    def __init__(self, model: str, loaded: LoadedEnsemble, limits: Limits, metrics: Metrics) -> None:
        super().__init__(model, loaded, limits, metrics)
        self.ensemble, spec = loaded.ensemble, loaded.spec
        cores, parts = usable_cores(), len(self.ensemble.runtimes)
        side_by_side = min(cores, parts)
        batches = CPU_BATCHES
        if (gpu := self.ensemble.gpu) is not None:
            room = (free_gpu_bytes(gpu) or 0) / limits.gpu_sharers
            batches = measure_batches(self.ensemble, CPU_BATCHES, room)
            warm_up(self.ensemble, batches)
        # By Ensemble.size_class. A map or history of twice the length takes up to four times the memory.
        longest = MAX_NODES if spec.keeps_map else limits.max_steps if self.ensemble.keeps_history else 1
        self.steps = [
            Workload(
                "step",
                parts,
                cores / side_by_side,
                max(1, batches.steps // 4**size),
                partial(step_work, loaded),
            )
            for size in range(1 + size_class(longest))
        ]
        # A plan's steps are an episode's, but they give way to those of robots that are on the move.
        self.plan_steps = [replace(each, kind="plan") for each in self.steps]
        self.rankings = Workload("plan", 1, max(1, cores / SPEAKERS_AT_ONCE), 1, _ranking_work)
        self.starts = Workload("start", parts, cores / side_by_side, batches.tokens, self.ensemble.start_work)
        if encoder := loaded.encoder:
            self.decodes = Workload("decode", 1, 1, _most_pixels(limits), partial(_decode_work, encoder))
            self.encodes = Workload("encode", 1, cores, ENCODE_BATCH, partial(_encode_work, encoder))
        self.senses = Workload("encode", 1, cores, ENCODE_BATCH, _sense_work)
        self._script = varied_scripts(spec)[0]
        self._checked_results = self._play_check()

        probe = self.ensemble.tokenize("go on . " * 10, truncate=True)
        began = time.monotonic()
        [state] = self.ensemble.start([probe])
        seconds = time.monotonic() - began
        self.start_pace, self.plan_pace = Pace(seconds, probe.length), Pace(STARTS_A_PLAN * seconds, 1)
        self.starts.measure(probe.length, seconds * side_by_side / parts)
        footprint = self.ensemble.footprint(state)
        self.bytes_per_token, self.state_bytes = footprint.memory // probe.length, footprint.state
        # An episode's two states hold three observations between them.
        views = USUAL_CANDIDATES + VIEWS * spec.needs_panorama
        self.observation_bytes = 3 * (4 * spec.features.width * views + spec.part_bytes)

        # A usual batch pads and copies its episodes' memory of the text. In one of large maps or long
        # histories, which has few episodes, attention takes more than that.
        text_bytes = self.bytes_per_token * max(member.max_tokens for member in spec.members)
        self.longest_text_bytes, batch_bytes = text_bytes, batches.steps * (text_bytes + spec.part_bytes)
        for size, workload in enumerate(self.steps[1:], 1):
            part = self.ensemble.activation_bytes(state, USUAL_LENGTH << size) + text_bytes // parts
            batch_bytes = max(batch_bytes, side_by_side * workload.max_size * part)
        picture_bytes = 0
        if encoder:
            width, height = encoder.spec.preprocessing.crop
            picture_bytes = unused_picture_bytes(limits, 0, 0) + WAITING_VIEWS * 3 * width * height
        tokens = sum(each.size for each in set(self.ensemble.tokenizers))
        overhead = MEMBER_BYTES * len(spec.members) + TOKEN_BYTES * tokens
        if speaker := loaded.planner.speaker:
            overhead += MEMBER_BYTES + TOKEN_BYTES * speaker.tokenizer.size
            batch_bytes += SPEAKERS_AT_ONCE * SPEAKER_BYTES
        _, site_overhead, site_batch = self.cost
        self.cost = Cost(loaded.contents, overhead + site_overhead, batch_bytes + picture_bytes + site_batch)
        # What is free now is what the graphs, their buffers and their activations have left.
        if gpu is not None and (free := free_gpu_bytes(gpu)) is not None:
            self.tables.limit = GPU_SHARE * free / limits.gpu_sharers - batch_bytes

    def reservation(self, tokens: int, replay: bool) -> Reservation:
        host, gpu = self.charge(tokens * self.bytes_per_token + 2 * self.state_bytes, 0)
        return Reservation(host, tokens * self.start_pace.seconds_each, replay, gpu, self.tables)

    def largest_reservation(self, replay: bool) -> Reservation:
        return self.reservation(self.loaded.spec.max_tokens, replay)

    def plan_reservation(self, tokens: int) -> Reservation:
        """For two rounds of states, and the candidates' views along as many routes as it could try."""
        spec = self.loaded.spec
        views = BEAM * (spec.max_moves + 1) * USUAL_CANDIDATES * 4 * spec.features.width
        host, gpu = self.charge(tokens * self.bytes_per_token + 2 * BEAM * self.state_bytes, views)
        return Reservation(host, self.plan_pace.seconds_each, False, gpu, self.tables)

    def charge(self, tensors: int, observations: int) -> tuple[int, int]:
        """An episode's bytes in main memory and on the GPU. Room for usual observations is always kept."""
        host = STREAM_BYTES + max(observations, self.observation_bytes)
        return (host, tensors) if self.ensemble.on_device else (host + tensors, 0)

    def _check_errors(self) -> list[float]:
        pairs = zip(self._play_check(), self._checked_results, strict=True)
        return [
            *super()._check_errors(),
            *(worst_errors([found], [expected]).max() for found, expected in pairs),
        ]

    def _play_check(self) -> list[Floats]:
        [results] = play(self.ensemble, [self._script])
        if encoder := self.loaded.encoder:
            results.append(encoder.encode(np.stack([encoder.spec.preprocessing.prepare(*sample_views(1))])))
        if depth := self.loaded.depth:
            results += depth.sense(sample_depths())
        return results


def serve(model: str, loaded: Loaded, limits: Limits, metrics: Metrics) -> ServedBundle:
    if isinstance(loaded, LoadedEnsemble):
        return ServedEnsemble(model, loaded, limits, metrics)
    return ServedBundle(model, loaded, limits, metrics)


def unused_picture_bytes(limits: Limits, pixels: int, views: int) -> int:
    """What is kept for pictures beyond those being decoded and encoded now."""
    return PIXEL_BYTES * (_most_pixels(limits) - pixels) + VIEW_BYTES * (ENCODE_BATCH - views)


def _most_pixels(limits: Limits) -> int:
    return limits.max_picture_pixels + CUTTING_PIXELS


def _question_work(items: list[Question]) -> Work[wire.Understanding]:
    [question] = items
    return Work([question.answer], list)


def _ranking_work(items: list[tuple[Planning, list[Route]]]) -> Work[wire.Planned]:
    [(planning, routes)] = items
    return Work([lambda: planning.answer(planning.planner.ends(planning.request, routes))], list)


def _decode_work(
    encoder: PictureEncoder, items: list[tuple[SentPicture, Picture]]
) -> Work[list[Pixels] | str]:
    [(sent, picture)] = items

    def decode() -> list[Pixels] | str:
        """Its views, or why it is refused: a damaged file is no failure of the server's."""
        try:
            return sent.cut(picture, encoder.spec.preprocessing)
        except InputError as error:
            return str(error)

    return Work([decode], list)


def _sense_work(items: list[Surroundings]) -> Work[Refused | None]:
    [surroundings] = items
    return Work([surroundings.sense], list)


def _encode_work(encoder: PictureEncoder, views: list[Pixels]) -> Work[Floats]:
    return Work([lambda: encoder.encode(np.stack(views))], lambda results: list(results[0]))
