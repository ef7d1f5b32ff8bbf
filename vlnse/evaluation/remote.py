"""Evaluation through a server, as robots would use it."""

import asyncio
import json
from collections.abc import Callable

import vlnse_client
from vlnse.base.errors import InputError
from vlnse.base.files import parse
from vlnse.evaluation.local import Evaluation, follow, instruction_text
from vlnse.world.feature_identity import FeatureIdentity
from vlnse.world.features import ViewFeatures, check_features
from vlnse.world.observation import Observation
from vlnse.world.simulator import Simulator
from vlnse.world.splits import Split

STEP_SECONDS = 600  # a batch job would rather wait for a busy server than fail


class RemoteEnsemble:
    """Pinned to the bundle that is served now, so that a reload cannot mix two into one result."""

    def __init__(self, address: str):
        self.address = address
        try:
            with vlnse_client.Client(address) as client:
                self.description = client.describe()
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
        truncated = 0

        async def robot(client: vlnse_client.AsyncClient) -> None:
            nonlocal truncated
            for row, text in waiting:
                try:
                    async with client.episode(
                        text, truncate=True, bundle=self.description.bundle, wait=True, timeout=STEP_SECONDS
                    ) as episode:
                        truncated += episode.truncated
                        going = True
                        while going:
                            seen = to_client(world.observe([row])[0], self.description.needs_panorama)
                            decision = await episode.step(seen, STEP_SECONDS)
                            going = follow(
                                world, row, decision.scores, self.description.max_moves, no_revisit
                            )
                except vlnse_client.VlnseError as error:
                    raise InputError(f"Episode {split.episodes[row].id}: {error}") from None
                advance(1)

        async def fleet() -> None:
            async with vlnse_client.AsyncClient(self.address) as client:
                try:
                    async with asyncio.TaskGroup() as robots:
                        for _ in range(concurrency):
                            robots.create_task(robot(client))
                except ExceptionGroup as failures:
                    raise failures.exceptions[0] from None

        asyncio.run(fleet())
        return Evaluation(split, world.walks, truncated)


def to_client(seen: Observation, panorama: bool) -> vlnse_client.Observation:
    """Candidates are named by their places."""
    candidates = [
        vlnse_client.Candidate(str(place), *parts)
        for place, parts in enumerate(zip(seen.headings, seen.elevations, seen.features, strict=True))
    ]
    return vlnse_client.Observation(
        seen.heading, seen.elevation, candidates, seen.panorama if panorama else None
    )
