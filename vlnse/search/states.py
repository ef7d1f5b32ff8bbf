"""One member's states after each path prefix, on disk, so that any later ensemble can branch from them."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from vlnse.base.arrays import Ints
from vlnse.ensemble.runtime import Named
from vlnse.ensemble.spec import Ragged
from vlnse.search.storage import RecordFile

_HISTORY = "/history"  # the field of a state that lists its rows in the history file


class StateStore:
    """A state is known by its slot. All states in one call have taken the same number of steps.

    Tensors that gain a row with each step are stored row by row. Where a step only puts a new row in
    front, as the past-action model does, a state shares the other rows with the one before it.
    """

    def __init__(self, stem: Path, first: Named, ragged: Mapping[str, Ragged], max_moves: int):
        self._first = first = dict(sorted(first.items()))  # every round must lay records out alike
        self._axes = {
            name: ragged[name].axis for name in first if name in ragged and ragged[name].length == "steps"
        }
        fixed = [(name, each.dtype, each.shape[1:]) for name, each in first.items() if name not in self._axes]
        growing = [(name, each.dtype, each.shape[2:]) for name, each in self._by_step(first).items()]
        if growing:
            fixed.append((_HISTORY, np.int32, (max_moves,)))
            self._history = RecordFile(stem.with_suffix(".history"), np.dtype(growing, align=True))
        self._states = RecordFile(stem.with_suffix(".states"), np.dtype(fixed, align=True))

    def take(self, slots: Ints, steps: int) -> tuple[Named, Ints]:
        """The states, and their (B, steps) history rows. Before any step, a slot is an episode's place."""
        rows = np.zeros((len(slots), 0), np.int64)
        if steps == 0:
            return {name: each[slots] for name, each in self._first.items()}, rows
        records = self._states.take(slots)
        state = {name: records[name].copy() for name in self._first if name not in self._axes}
        if self._axes:
            rows = records[_HISTORY][:, :steps]
            history = self._history.take(rows)
            state |= {name: np.moveaxis(history[name], 1, axis).copy() for name, axis in self._axes.items()}
        return state, rows

    def add(self, state: Named, before: Named, rows: Ints) -> Ints:
        """Store the states that follow what `take` gave, and give their slots."""
        records = np.zeros(len(rows), self._states.dtype)
        for name in state.keys() - self._axes.keys():
            records[name] = state[name]
        if self._axes:
            new, old = self._by_step(state), self._by_step(before)
            steps = rows.shape[1] + 1
            shared = all(np.array_equal(new[name][:, 1:], old[name]) for name in new)
            fresh = np.zeros((len(rows), 1 if shared else steps), self._history.dtype)
            for name, each in new.items():
                fresh[name] = each[:, : fresh.shape[1]]
            records[_HISTORY][:, :steps] = np.hstack([self._history.append(fresh), rows])[:, :steps]
        return self._states.append(records)

    def _by_step(self, state: Named) -> Named:
        return {name: np.moveaxis(state[name], axis, 1) for name, axis in self._axes.items()}
