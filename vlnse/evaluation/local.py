"""Walk a split's episodes under an ensemble's votes."""

from collections.abc import Callable, Sequence

from vlnse.base.errors import InputError
from vlnse.base.gpus import free_gpu_bytes
from vlnse.bundle.batch_sizes import BatchSizes, measure_batches
from vlnse.ensemble.engine import Ensemble, EpisodeState, Outcome
from vlnse.ensemble.instruction import Instruction
from vlnse.evaluation.walks import Evaluation, final_confidence, follow, read_instructions
from vlnse.world.features import ViewFeatures, check_features
from vlnse.world.simulator import Simulator
from vlnse.world.splits import Split

CPU_BATCHES = BatchSizes(steps=64, tokens=1024)  # more would only fall out of the cache


def evaluate(
    ensemble: Ensemble,
    split: Split,
    features: ViewFeatures,
    *,
    no_revisit: bool = False,
    advance: Callable[[int], None] = lambda count: None,
    on_step: Callable[[int, Outcome], None] = lambda row, outcome: None,
) -> Evaluation:
    """`advance` hears of finished episodes, and `on_step` of every step, by the episode's place."""
    check_features(ensemble.spec.features, features, split)
    world = Simulator(split.graphs, features, split.episodes)
    instructions = read_instructions(ensemble, split)
    batch = CPU_BATCHES
    if ensemble.gpu is not None and len(instructions) > batch.steps:
        batch = measure_batches(ensemble, batch, free_gpu_bytes(ensemble.gpu))
    max_moves = ensemble.spec.max_moves
    # Like lengths share batches, which spares padding. New episodes take the places of finished ones.
    waiting = sorted(range(len(instructions)), key=lambda row: instructions[row].length)
    confidences: list[float | None] = [None] * len(instructions)
    live: dict[int, EpisodeState] = {}
    while waiting or live:
        while waiting and len(live) <= batch.steps * 3 // 4:
            rows = _take(waiting, instructions, batch.steps - len(live), batch.tokens)
            live.update(zip(rows, ensemble.start([instructions[row] for row in rows]), strict=True))
        rows = list(live)
        for row, outcome in zip(rows, ensemble.step(list(live.values()), world.observe(rows)), strict=True):
            if not outcome.finite:
                raise InputError(
                    f"Episode {split.episodes[row].id} got scores that are not finite. "
                    "Check the features for very large values, and the members for diverged training."
                )
            on_step(row, outcome)
            live[row], decision = outcome.state, outcome.decide(max_moves)
            going = follow(world, row, decision, no_revisit)
            if not going or outcome.state.steps == outcome.state.space.most_steps(max_moves):
                confidences[row] = final_confidence(decision)
                del live[row]
        advance(len(rows) - len(live))
    return Evaluation(
        split,
        world.walks,
        sum(instruction.truncated for instruction in instructions),
        sum(bool(instruction.unfamiliar) for instruction in instructions),
        confidences,
        world.named,
    )


def _take(waiting: list[int], instructions: Sequence[Instruction], room: int, tokens: int) -> list[int]:
    count = min(room, len(waiting), max(1, tokens // instructions[waiting[-1]].length))
    return [waiting.pop() for _ in range(count)]
