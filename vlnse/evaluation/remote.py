"""Evaluation through a server, as robots would use it."""

import asyncio
import json
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

import uvloop

import vlnse_client
from vlnse.base.errors import InputError, some_of
from vlnse.base.files import parse
from vlnse.base.terminal import note
from vlnse.ensemble.action_space import first_action_space
from vlnse.evaluation.walks import Evaluation, check_familiar, final_confidence, follow, instruction_text
from vlnse.world.feature_identity import FeatureIdentity
from vlnse.world.features import ViewFeatures, check_features
from vlnse.world.observation import Observation
from vlnse.world.simulator import Simulator
from vlnse.world.splits import Split
from vlnse_client.episode_id import is_episode_id

STEP_SECONDS = 600  # a batch job would rather wait for a busy server than fail
LOADING_SECONDS = 120  # for which a server that does not answer yet is waited for


class RemoteEnsemble:
    """Pinned to the bundle that is served now, so that a reload cannot mix two into one result."""

    def __init__(self, address: str, model: str | None = None):
        self.address, self.model = address, model
        try:
            with vlnse_client.Client(address, model=model) as client:
                self.description = _describe_when_ready(client, address)
        except vlnse_client.VlnseError as error:
            raise InputError(str(error)) from None
        self.features = parse(FeatureIdentity, json.loads(self.description.features_identity), address)

    def evaluate(
        self,
        split: Split,
        features: ViewFeatures,
        concurrency: int,
        no_revisit: bool,
        advance: Callable[[int], None],
    ) -> Evaluation:
        check_features(self.features, features, split)
        world = Simulator(split.graphs, features, split.episodes)
        waiting = iter(enumerate([instruction_text(episode) for episode in split.episodes]))
        truncated, unfamiliar = 0, list[tuple[int, str]]()
        confidences: list[float | None] = [None] * len(split.episodes)
        most_steps = first_action_space(self.description.keeps_map).most_steps(self.description.max_moves)
        open_episode = partial(
            vlnse_client.AsyncClient.episode,
            truncate=True,
            allow_unfamiliar=True,
            bundle=self.description.bundle,
            wait=True,
            timeout=STEP_SECONDS,
        )

        async def robot(client: vlnse_client.AsyncClient) -> None:
            nonlocal truncated
            for row, text in waiting:
                name = split.episodes[row].id
                try:
                    async with open_episode(
                        client, text, episode_id=name if is_episode_id(name) else None
                    ) as episode:
                        if episode.unfamiliar:
                            unfamiliar.append((row, episode.unfamiliar))
                            check_familiar(split, unfamiliar)
                        truncated += episode.truncated
                        going = True
                        while going and episode.steps < most_steps:
                            seen = to_client(world.observe([row])[0], self.description)
                            decision = await episode.step(seen, STEP_SECONDS)
                            going = follow(world, row, decision, no_revisit)
                        confidences[row] = final_confidence(decision)
                except vlnse_client.VlnseError as error:
                    raise InputError(f"Episode {name}: {error.args[0]}") from None
                advance(1)

        self._run(robot, concurrency)
        return Evaluation(split, world.walks, truncated, len(unfamiliar), confidences, world.named)

    def evaluate_plans(
        self, split: Split, features: ViewFeatures, concurrency: int, advance: Callable[[int], None]
    ) -> Evaluation:
        """The server plans in its own copies of the buildings."""
        split.require_plannable()
        if missing := set(split.scans) - set(self.description.buildings):
            raise InputError(
                f"The bundle at {self.address} cannot plan in {some_of(missing)}. Export it with --plan and "
                "this split."
            )
        world, waiting = Simulator(split.graphs, features, split.episodes), iter(enumerate(split.episodes))
        truncated, unfamiliar = 0, list[tuple[int, str]]()
        chances: list[float | None] = [None] * len(split.episodes)

        async def robot(client: vlnse_client.AsyncClient) -> None:
            nonlocal truncated
            for row, episode in waiting:
                try:
                    plan = await client.plan(
                        instruction_text(episode),
                        episode.path[0],
                        episode.heading,
                        building=episode.scan,
                        truncate=True,
                        allow_unfamiliar=True,
                        bundle=self.description.bundle,
                        wait=True,
                        episode_id=episode.id if is_episode_id(episode.id) else None,
                    )
                except vlnse_client.VlnseError as error:
                    raise InputError(f"Episode {episode.id}: {error.args[0]}") from None
                if plan.unfamiliar:
                    unfamiliar.append((row, plan.unfamiliar))
                    check_familiar(split, unfamiliar)
                truncated, chances[row] = truncated + plan.truncated, plan.destinations[0].chance
                try:
                    world.move(row, plan.destinations[0].path)
                except (KeyError, ValueError):
                    raise InputError(
                        f"The server's graph of {episode.scan} is not the one in --data."
                    ) from None
                advance(1)

        self._run(robot, concurrency)
        return Evaluation(split, world.walks, truncated, len(unfamiliar), chances, world.named, planned=True)

    def _run(
        self, robot: Callable[[vlnse_client.AsyncClient], Coroutine[Any, Any, None]], concurrency: int
    ) -> None:
        async def fleet() -> None:
            async with vlnse_client.AsyncClient(self.address, model=self.model) as client:
                try:
                    async with asyncio.TaskGroup() as robots:
                        for _ in range(concurrency):
                            robots.create_task(robot(client))
                except ExceptionGroup as failures:
                    raise failures.exceptions[0] from None

        uvloop.run(fleet())


def _describe_when_ready(client: vlnse_client.Client, address: str) -> vlnse_client.Description:
    try:
        return client.describe()
    except vlnse_client.Unavailable:
        note(f"No server answers at {address}. Waiting up to {LOADING_SECONDS} s, in case one is loading.")
        return client.describe(LOADING_SECONDS, wait=True)


def to_client(seen: Observation, served: vlnse_client.Description) -> vlnse_client.Observation:
    """With what the server needs, and no more."""
    blank = [None] * (1 + len(seen.ids))
    here, *places = blank if seen.positions is None or not served.needs_viewpoint else seen.positions.tolist()
    candidates = [
        vlnse_client.Candidate(name, heading, elevation, features, position=position)
        for name, heading, elevation, features, position in zip(
            seen.ids, seen.headings, seen.elevations, seen.features, places, strict=True
        )
    ]
    return vlnse_client.Observation(
        seen.heading,
        seen.elevation,
        candidates,
        seen.panorama if served.needs_panorama else None,
        viewpoint=seen.viewpoint if served.needs_viewpoint else None,
        position=here,
        parts={name: vlnse_client.Part(*part) for name, part in seen.parts.items() if name in served.parts},
    )
