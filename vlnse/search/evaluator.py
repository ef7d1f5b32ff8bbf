"""Evaluates rounds of ensembles on a split: chunk by chunk, across processes, and resumably."""

import shutil
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from vlnse.base.arrays import Doubles, Ints
from vlnse.base.distributed import Group
from vlnse.base.files import key_of
from vlnse.base.terminal import progress
from vlnse.ensemble.instruction import read_instruction
from vlnse.ensemble.spec import check_can_vote
from vlnse.ensemble.vote import Vote
from vlnse.evaluation.walks import check_familiar, instruction_text
from vlnse.search.budget import Demand, divide, release_freed_memory
from vlnse.search.chunk import Chunk
from vlnse.search.contenders import ContenderBackend
from vlnse.search.storage import load_arrays, save_arrays, seal, sealed_files
from vlnse.search.walking import Endings, Team, walk
from vlnse.world.features import ViewFeatures
from vlnse.world.metrics import AnyScores, scores_kind, summarise
from vlnse.world.splits import Split

# Scores are added as whole multiples of this, so that no order or sharding can change a sum or a tie.
_UNIT = 2.0**-32


class SharedEvaluator:
    """Every process of `group` makes the same calls, and gets the same answers."""

    def __init__(
        self,
        backends: Sequence[ContenderBackend],
        split: Split,
        features: ViewFeatures,
        rule: Vote,
        *,
        budget: float,
        demand: Demand,
        folder: Path,
        group: Group,
    ):
        self.backends, self.split, self.features, self.rule = backends, split, features, rule
        self.budget, self.folder, self.group = budget, folder, group
        self._kind = scores_kind(split.episodes[0])
        self.work: Counter[str] = Counter()  # encodes and steps in all, and the resumed_steps among them
        self._rounds: dict[Team, tuple[str, int]] = {}  # each ensemble's round, and its place in that

        check_can_vote([backend.spec for backend in backends])
        lengths = {}
        for tokenizer, backend in {each.tokenizer: each for each in backends}.items():
            read = [
                read_instruction(instruction_text(e), [backend.spec], [tokenizer], True)
                for e in split.episodes
            ]
            check_familiar(
                split, [(place, each.unfamiliar) for place, each in enumerate(read) if each.unfamiliar]
            )
            lengths[tokenizer] = [each.tokens[0].full_length for each in read]
        self.cut = [  # by member: the places of the instructions that are too long for it
            np.flatnonzero(np.array(lengths[each.tokenizer]) > each.spec.max_tokens) for each in backends
        ]
        longest = np.max(list(lengths.values()), axis=0).tolist()
        degrees = np.concatenate([graph.joined.sum(1) for graph in split.graphs.values()])
        observed = int(degrees.sum()) * 4 * features.width
        self.division = divide(budget, backends, longest, 1 + int(degrees.max()), observed, demand, group)

    def metrics(self, teams: Sequence[Team], label: str, last: bool) -> list[dict[str, float]]:
        """One round. After the `last`, states and encodings are of no more use, and are deleted."""
        name = key_of(teams)
        self._rounds |= {team: (name, place) for place, team in enumerate(teams)}
        for backend in self.backends:
            backend.threads = self.division.threads
        totals, work = np.zeros((len(teams), len(self._kind._fields)), np.int64), Counter[str]()
        episodes = sum(map(len, self.division.chunks))
        with progress(label, episodes, shown=self.group.is_main) as advance:
            for places in self.division.chunks:
                file = self._file(places, name)
                if not (resumed := file in sealed_files(file.with_suffix(".json"))):
                    self._walk(places, teams, file, last)
                    release_freed_memory(self.budget)
                saved = load_arrays(file)
                totals += _totals(Endings(**saved["endings"]))
                encodes, steps = saved["work"]["counts"].tolist()
                work.update(encodes=encodes, steps=steps, resumed_steps=steps * resumed)
                advance(len(places))
        gathered = self.group.gather((totals, work))
        for _, each in gathered:
            self.work.update(each)
        count = len(self.split.episodes)
        sums = np.sum([each for each, _ in gathered], axis=0) * _UNIT
        return [
            {key: value / count for key, value in summarise([self._kind(*row)]).items()} | {"episodes": count}
            for row in sums.tolist()
        ]

    def scores(self, team: Team) -> list[AnyScores]:
        """Of each episode, in the split's order, for an ensemble of an earlier round."""
        name, row = self._rounds[team]
        own: list[tuple[list[int], Doubles]] = []
        for places in self.division.chunks:
            endings = Endings(**load_arrays(self._file(places, name))["endings"])
            own.append((places, endings.scores[endings.rows[row]]))
        table = np.empty((len(self.split.episodes), len(self._kind._fields)))
        for places, scores in (part for parts in self.group.gather(own) for part in parts):
            table[places] = scores
        return [self._kind(*each) for each in table.tolist()]

    def truncated(self, team: Team) -> int:
        return len(np.unique(np.concatenate([self.cut[member] for member in team])))

    def _file(self, places: list[int], name: str) -> Path:
        return self.folder / key_of(self.split.digest, places) / f"{name}.safetensors"

    def _walk(self, places: list[int], teams: Sequence[Team], file: Path, last: bool) -> None:
        episodes = self.split.subset(self.split.episodes[place] for place in places)
        chunk = Chunk(episodes, self.features, self.backends, file.parent / "prefixes", keep=not last)
        max_moves = [backend.spec.max_moves for backend in self.backends]
        with ThreadPoolExecutor(self.division.workers, "contender") as pool:
            endings = walk(chunk.tree, teams, max_moves, self.rule, chunk.step, pool, forget=last)
        if not last:
            chunk.save()
        counts = np.array([sum(chunk.encodes), sum(chunk.steps)])
        save_arrays(file, {"endings": endings._asdict(), "work": {"counts": counts}})
        seal([file], file.with_suffix(".json"))
        if last:
            shutil.rmtree(chunk.folder)


def _totals(endings: Endings) -> Ints:
    """(ensembles, metrics)"""
    whole = np.rint(endings.scores.T / _UNIT).astype(np.int64)
    return np.stack([column.take(endings.rows).sum(1) for column in whole], axis=1)
