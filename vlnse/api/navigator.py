"""An ensemble in this process, behind the client's interface."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from threading import Lock
from typing import Self

import vlnse_client
from vlnse.base.device_names import check_device
from vlnse.base.errors import InputError
from vlnse.base.terminal import note
from vlnse.planning.routes import NotFiniteError
from vlnse.protocol import replies
from vlnse.protocol.errands import Question
from vlnse.protocol.limits import Limits
from vlnse.protocol.navigation import Navigation, begin_together, step_together
from vlnse.protocol.plans import Planning
from vlnse.protocol.refusals import Refused
from vlnse.protocol.sources import BundleSource, Loaded, LoadedEnsemble
from vlnse.runtimes.onnx_backend import tied_to_process
from vlnse.world.graph import load_graphs
from vlnse_client import navigator_pb2 as wire
from vlnse_client.answers import decode_decision, decode_description
from vlnse_client.episode import encode_start
from vlnse_client.errands import decode_understanding, encode_question
from vlnse_client.errors import from_refusal
from vlnse_client.observation import fill_observation
from vlnse_client.plans import decode_plan, encode_plan

_LIMITS = Limits()


def load(
    path: str | os.PathLike[str],
    device: str = "auto",
    *,
    data: str | os.PathLike[str] | None = None,
    features: str | os.PathLike[str] | None = None,
) -> "Navigator":
    """Open a bundle, which needs no torch, or an ensemble file. `device` is auto, cpu, cuda or cuda:N.

    With a `data` folder and its `features`, plans are in those buildings, and not in a bundle's own.
    """
    if not (found := Path(path).expanduser()).exists():
        raise InputError(f"{path} does not exist. Give a bundle's folder or an ensemble file.")
    if (data is None) != (features is None):
        raise InputError("To plan in your own buildings, give both data and features.")
    check_device(device)
    source = BundleSource(found.resolve(), device) if found.is_dir() else None
    loaded = source.load() if source else _load_file(found, device, plans=data is not None)
    if data is not None and features is not None:
        from vlnse.planning.survey import read_buildings

        graphs, members = load_graphs(Path(data).expanduser()), loaded.with_members
        members.buildings = read_buildings(members.spec, graphs, Path(features).expanduser())
    return Navigator(loaded, source)


def _load_file(path: Path, device: str, plans: bool) -> LoadedEnsemble:
    from vlnse.base.devices import choose_device
    from vlnse.members.ensemble_file import read_ensemble_file
    from vlnse.protocol.torch_source import TorchSource
    from vlnse.speaker.planning import torch_planner

    def tell(event: str, member: str, settings: list[str]) -> None:
        note(f"{member}: {event} {', '.join(settings)}")

    loaded = TorchSource(path, device, "fp32", 1.0, tell).load()
    if plans:
        loaded.planner = torch_planner(read_ensemble_file(path), loaded.ensemble, choose_device(device))
    return loaded


class Navigator:
    """As `vlnse_client.Client`. Safe to share among threads, each with episodes of its own."""

    def __init__(self, loaded: Loaded, bundle: BundleSource | None = None):
        self._loaded: Loaded | None = loaded
        self._bundle, self._process, self._reviving = bundle, os.getpid(), Lock()

    @property
    def loaded(self) -> Loaded:
        if self._loaded is None:
            raise vlnse_client.UsageError("The navigator is closed.")
        if self._process != os.getpid():
            with self._reviving:
                if self._process != os.getpid():
                    self._loaded, self._process = self._after_fork(self._loaded), os.getpid()
        return self._loaded

    def _after_fork(self, inherited: Loaded) -> Loaded:
        if isinstance(inherited, LoadedEnsemble) and inherited.ensemble.on_device:
            raise vlnse_client.UsageError(
                "A GPU does not survive a fork. Start processes with `spawn`, and call vlnse.load in each."
            )
        if self._bundle is None or not tied_to_process:
            return inherited
        if (loaded := self._bundle.load()).id != inherited.id:
            raise vlnse_client.UsageError(
                f"A forked process reads its bundle again, and {self._bundle.path} has been replaced. "
                "Call vlnse.load in this process."
            )
        if isinstance(inherited, LoadedEnsemble):
            loaded.with_members.buildings = inherited.buildings
        return loaded

    def describe(self, timeout: float | None = None, wait: bool = False) -> vlnse_client.Description:
        return decode_description(replies.description(self.loaded, _LIMITS))

    def episode(
        self,
        instruction: str,
        truncate: bool = False,
        max_moves: int | None = None,
        bundle: str | None = None,
        attention: bool = False,
        wait: bool = False,
        timeout: float | None = None,
        allow_unfamiliar: bool = False,
        episode_id: str | None = None,
    ) -> "LocalEpisode":
        """`wait` and `timeout` are taken so that a client's loop runs as it is. Nothing here has to wait."""
        return LocalEpisode(
            self,
            encode_start(instruction, truncate, max_moves, bundle, attention, allow_unfamiliar, episode_id),
        )

    def plan(
        self,
        instruction: str,
        viewpoint: str,
        heading: float,
        *,
        building: str | None = None,
        destinations: int = 3,
        truncate: bool = False,
        bundle: str | None = None,
        wait: bool = False,
        timeout: float | None = None,
        allow_unfamiliar: bool = False,
        episode_id: str | None = None,
    ) -> vlnse_client.Plan:
        """As `Client.plan`."""
        request = encode_plan(
            instruction,
            viewpoint,
            heading,
            building,
            destinations,
            truncate,
            bundle,
            wait,
            allow_unfamiliar,
            episode_id,
        )
        with _as_the_clients_errors(request.episode_id):
            planning = Planning(request, self.loaded.with_members, _LIMITS)
            try:
                [ends] = planning.planner.try_routes([planning.request])
            except NotFiniteError as error:
                raise Refused("model_failure", str(error)) from None
        return decode_plan(planning.answer(ends), request.episode_id)

    def understand(
        self,
        instruction: str,
        x: float,
        y: float,
        yaw: float,
        *,
        site: str | None = None,
        bundle: str | None = None,
        wait: bool = False,
        timeout: float | None = None,
        episode_id: str | None = None,
    ) -> vlnse_client.Understanding:
        """As `Client.understand`."""
        request = encode_question(instruction, x, y, yaw, site, bundle, wait, episode_id)
        with _as_the_clients_errors(request.episode_id):
            return decode_understanding(Question(request, self.loaded, _LIMITS).answer(), request.episode_id)

    def close(self) -> None:
        self._loaded = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class LocalEpisode:
    """As `vlnse_client.Episode`."""

    steps = replays = 0
    _chosen: str | None = None

    def __init__(self, navigator: Navigator, start: wire.Start):
        self._navigator, self._stepping, loaded = navigator, Lock(), navigator.loaded
        self.id = start.episode_id
        with _as_the_clients_errors(self.id):
            navigation = Navigation(start, loaded.with_members, _LIMITS)
        started, instruction = navigation.started, navigation.instruction
        self.bundle, self.truncated, self.max_moves = started.bundle, started.truncated, started.max_moves
        self.unknown_words, self.unfamiliar = instruction.unknown_words, instruction.unfamiliar
        begin_together([navigation])
        self._navigation: Navigation | None = navigation

    def step(
        self, observation: vlnse_client.Observation, timeout: float | None = None
    ) -> vlnse_client.Decision:
        """Decide on one observation. A step that raises counts as never taken."""
        if not self._stepping.acquire(blocking=False):
            raise vlnse_client.UsageError("This episode is already in a step. Its steps must not overlap.")
        try:
            with _as_the_clients_errors(self.id):
                return self._step(observation)
        finally:
            self._stepping.release()

    def close(self) -> None:
        self._navigation = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _step(self, observation: vlnse_client.Observation) -> vlnse_client.Decision:
        if (navigation := self._navigation) is None:
            raise vlnse_client.UsageError("The episode is closed.")
        navigation.loaded = self._navigator.loaded.with_members  # another one, after a fork
        began, seen = time.monotonic(), wire.Observation()
        fill_observation(seen, observation, self._chosen)
        [answer] = step_together([navigation], [seen])
        if isinstance(answer, Refused):
            raise answer
        self.steps += 1
        message = answer.decision
        self._chosen = message.candidate if navigation.started.needs_depths else None
        message.batch_size, message.compute_seconds = 1, time.monotonic() - began
        return decode_decision(message, navigation.started, self.id, message.compute_seconds)


@contextmanager
def _as_the_clients_errors(episode_id: str) -> Iterator[None]:
    try:
        try:
            yield
        except Refused as refusal:
            raise from_refusal(refusal.cause, str(refusal)) from None
    except vlnse_client.VlnseError as error:
        error.episode_id = episode_id
        raise
