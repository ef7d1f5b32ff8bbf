"""The kinds of batch that a member's step may read, by the name that `Policy.reads` gives."""

from vlnse.ensemble.batches.candidates import CANDIDATES
from vlnse.ensemble.batches.ghosts import GHOSTS, GhostBatch
from vlnse.ensemble.batches.histories import HISTORIES, HistoryBatch
from vlnse.ensemble.batches.kind import BatchKind
from vlnse.ensemble.batches.maps import MAPS, OBJECT_MAPS, MapBatch

__all__ = ["KINDS", "BatchKind", "GhostBatch", "HistoryBatch", "MapBatch"]

KINDS: dict[str, BatchKind] = {
    "candidates": CANDIDATES,
    "history": HISTORIES,
    "map": MAPS,
    "map with objects": OBJECT_MAPS,
    "ghosts": GHOSTS,
}
