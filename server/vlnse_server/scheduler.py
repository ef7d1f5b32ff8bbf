"""What runs next. There are no tensors, threads or clocks here: the runner says what time it is.

A job is one episode's step or start, one picture to decode, one view to encode, or a piece of a plan. Waiting
jobs form a batch, and a batch runs as parts, one for each member. The rules are:

1. Steps never wait for other kinds of work. They get all the cores, even those on which a part of another
   kind is still running. The operating system shares such a core until that part ends.
2. Starts, pictures and plans get all the cores while there are no steps. Beside steps they run one part at a
   time, with a bounded rest after each. Their kinds get equal time.
3. Within a kind, workloads take turns, a batch each, so a busy bundle does not hold up another. Within a
   workload, owners take turns, a job each.
4. A batch takes jobs until, at the speed lately measured, a part of it will take PART_SECONDS.
5. Every batch reads all the weights, so a small batch of steps waits for the running one to end, and then
   briefly for the episodes that were just answered and are expected to come straight back.
6. While a full batch of starts waits, and only such episodes are stepping, starts get all the cores beside
   the steps. That fills the moments in which steps gather, and makes their batches larger.
"""

from asyncio import Future
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from threading import Lock
from typing import TYPE_CHECKING, Any, Literal, get_args

if TYPE_CHECKING:
    from vlnse.ensemble.engine import Work

Kind = Literal["step", "start", "decode", "encode", "plan"]
KINDS: tuple[Kind, ...] = get_args(Kind)

PART_SECONDS = 0.2  # long enough for reading a full-size member's weights to be a small share of it
GATHER_SHARE = 0.25  # of the last batch's time, for rule 5
QUICK_GATHER_SHARE = 2  # for a small model, whose time goes on the batch's own cost, and on the messages
QUICK_GATHER, LONGEST_GATHER = 0.004, 0.015  # seconds: the most for a small model, and for any
REST_FACTOR, LONGEST_REST = 4, 0.3  # for rule 2: times the part's own time, and seconds
HARMLESS_SECONDS = 0.01  # a part this short holds no step up, so its batch's next follows without a rest
MOST_PADDED = 4  # times a batch's `max_size`, once each of its jobs is padded to the largest
STUCK_PATIENCE = 4  # one part may take this many times as long as a standstill, if others go on ending


@dataclass(eq=False)
class Workload:
    """One kind and size of work on one bundle. Only jobs of the same workload share a batch."""

    kind: Kind
    parts: int  # of a batch
    cores: float  # that a part keeps busy
    max_size: int  # of a batch, for memory's sake. For "decode", of all that run at once
    make_work: Callable[[list[Any]], "Work[Any]"]  # from the items of a batch's jobs
    recent_seconds: float = 0.0  # that recent parts took, and the sizes of their batches
    recent_size: float = 0.0

    @property
    def batch_size(self) -> float:
        if not self.recent_seconds:
            return 1
        return min(self.max_size, PART_SECONDS * self.recent_size / self.recent_seconds)

    def measure(self, size: int, seconds: float) -> None:
        if self.recent_seconds:  # one pause must not shrink the batches, or shut the door on new episodes
            seconds = min(seconds, 3 * self.recent_seconds * max(1, size / self.recent_size))
        self.recent_seconds = 0.8 * self.recent_seconds + seconds
        self.recent_size = 0.8 * self.recent_size + size


@dataclass(eq=False, slots=True)
class Job:
    workload: Workload
    owner: Hashable
    size: int  # in steps, tokens, pixels or views
    item: Any = None  # the step, instruction, picture or view
    alone: bool = False  # it shares no batch
    returns: bool = False  # its episode is expected to send a step as soon as this one is answered
    answer: Future[tuple[Any, Any]] = field(init=False)  # the runner sets these two
    queued_at: float = 0.0


@dataclass(eq=False, slots=True)
class Batch:
    workload: Workload
    jobs: list[Job]
    size: int
    began: float
    parts_begun: int = 0
    parts_ended: int = 0
    # The runner's. The first part to begin makes the work, and the last to end finishes it.
    making: Lock = field(default_factory=Lock)
    work: "Work[Any] | None" = None
    results: dict[int, Any] = field(default_factory=dict)  # by part
    error: Exception | None = None


@dataclass(eq=False, slots=True)
class BatchPart:
    batch: Batch
    index: int
    began: float
    watched_seconds: float = 0.0


@dataclass
class Queue:
    """The waiting jobs of one kind, by workload and then by owner, in the order of their turns."""

    turns: OrderedDict[Workload, OrderedDict[Hashable, deque[Job]]] = field(default_factory=OrderedDict)
    count: int = 0
    size: int = 0
    batch: Batch | None = None  # one with parts that have not begun
    served_seconds: float = 0.0  # that this kind has had

    def add(self, job: Job) -> None:
        if (owners := self.turns.get(job.workload)) is None:
            owners = self.turns[job.workload] = OrderedDict()
        owners.setdefault(job.owner, deque()).append(job)
        self.count += 1
        self.size += job.size

    def remove(self, job: Job) -> None:
        if (owners := self.turns.get(job.workload)) and job in (own := owners.get(job.owner) or deque()):
            own.remove(job)
            self.count -= 1
            self.size -= job.size
            if not own:
                del owners[job.owner]
            if not owners:
                del self.turns[job.workload]

    @property
    def first(self) -> Job:
        return next(iter(next(iter(self.turns.values())).values()))[0]

    def take(self, now: float) -> Batch:
        """The first job, and as many more of its workload as fit."""
        workload, owners = next(iter(self.turns.items()))
        self.turns.move_to_end(workload)
        batch, limit, most, largest = Batch(workload, [], 0, now), workload.batch_size, workload.max_size, 0
        while owners and batch.size < limit:
            job = next(iter(owners.values()))[0]
            if batch.jobs and (
                batch.jobs[0].alone
                or job.alone
                or batch.size + job.size > most
                or (len(batch.jobs) + 1) * max(largest, job.size) > MOST_PADDED * most
            ):
                break
            owners.move_to_end(job.owner)
            self.remove(job)
            batch.jobs.append(job)
            batch.size, largest = batch.size + job.size, max(largest, job.size)
        return batch


class Scheduler:
    def __init__(self, cores: int) -> None:
        self._cores = cores + 1e-6  # parts' shares of them are rounded
        self.queues = {kind: Queue() for kind in KINDS}
        self._steps, *self._others = self.queues.values()
        self.running: list[BatchPart] = []
        self.gather_until = 0.0  # ask `next_part` again then
        self._returning = 0
        self._rest_until = 0.0
        self._least_served_seconds = 0.0
        self._standstill_seconds = 0.0

    def add(self, job: Job) -> None:
        self.queues[job.workload.kind].add(job)
        self._returning -= job.workload.kind == "step"

    def expect_one_fewer(self) -> None:
        """An episode whose last job `returns` has ended instead."""
        self._returning -= 1

    def withdraw(self, job: Job) -> None:
        self.queues[job.workload.kind].remove(job)

    def next_part(self, now: float) -> BatchPart | None:
        """Call it until it gives None, whenever a job has been added or a part has ended."""
        gathering = self._returning > 0 and now < self.gather_until
        queue = self._steps if self._steps_may_run(gathering) else self._other_that_may_run(gathering, now)
        if queue is None:
            return None
        batch = queue.batch or queue.take(now)
        self.running.append(part := BatchPart(batch, batch.parts_begun, now))
        batch.parts_begun += 1
        queue.batch = batch if batch.parts_begun < batch.workload.parts else None
        return part

    def end(self, part: BatchPart, now: float) -> None:
        batch, workload = part.batch, part.batch.workload
        self.running.remove(part)
        self._standstill_seconds = 0.0
        workload.measure(batch.size, now - part.began)
        self.queues[workload.kind].served_seconds += now - part.began
        batch.parts_ended += 1
        is_last = batch.parts_ended == workload.parts
        if workload.kind != "step" and (is_last or now - part.began > HARMLESS_SECONDS):
            self._rest_until = now + min(REST_FACTOR * (now - part.began), LONGEST_REST)
        returning = sum(job.returns for job in batch.jobs) if is_last else 0
        if returning:
            took = now - batch.began
            seconds = max(GATHER_SHARE * took, min(QUICK_GATHER_SHARE * took, QUICK_GATHER))
            self._returning = returning + (max(self._returning, 0) if now < self.gather_until else 0)
            self.gather_until = now + min(seconds, LONGEST_GATHER)

    def is_hung(self, passed_seconds: float, hang_seconds: float) -> bool:
        """Whether parts are running and none ends. However long the queues are, that is no hang."""
        self._standstill_seconds = self._standstill_seconds + passed_seconds if self.running else 0.0
        for part in self.running:
            part.watched_seconds += passed_seconds
        return self._standstill_seconds > hang_seconds or any(
            part.watched_seconds > STUCK_PATIENCE * hang_seconds for part in self.running
        )

    def unfinished_jobs(self) -> list[Job]:
        jobs = [job for part in self.running for job in part.batch.jobs]
        for queue in self.queues.values():
            jobs += queue.batch.jobs if queue.batch else []
            jobs += [job for owners in queue.turns.values() for own in owners.values() for job in own]
        return jobs

    def running_size(self, kind: Kind) -> int:
        return sum(part.batch.size for part in self.running if part.batch.workload.kind == kind)

    def _busy_cores(self, steps: bool) -> float:
        workloads = (part.batch.workload for part in self.running)
        return sum(each.cores for each in workloads if (each.kind == "step") == steps)

    def _steps_may_run(self, gathering: bool) -> bool:
        queue = self._steps
        if not (queue.batch or queue.count):
            return False
        workload, busy = (queue.batch or queue.first).workload, self._busy_cores(steps=True)
        if busy + workload.cores > self._cores:
            return False
        return bool(queue.batch) or queue.size >= workload.batch_size or not (busy or gathering)

    def _other_that_may_run(self, gathering: bool, now: float) -> Queue | None:
        if not (waiting := [queue for queue in self._others if queue.batch or queue.count]):
            return None
        for queue in waiting:  # a kind saves up no time while it has no work
            queue.served_seconds = max(queue.served_seconds, self._least_served_seconds)
        queue = min(waiting, key=lambda each: each.served_seconds)
        self._least_served_seconds = queue.served_seconds
        busy = self._busy_cores(steps=False)
        if (gathering or self._busy_cores(steps=True)) and not self._starts_hold_up_simulators(queue):
            return None if busy or now < self._rest_until else queue
        following = queue.batch or queue.first
        workload = following.workload
        if busy + workload.cores > self._cores:
            return None
        pixels = self.running_size("decode")
        if workload.kind == "decode" and pixels and pixels + following.size > workload.max_size:
            return None
        return queue

    def _starts_hold_up_simulators(self, queue: Queue) -> bool:
        workload, begun = (queue.batch or queue.first).workload, queue.batch.size if queue.batch else 0
        steps = (part.batch for part in self.running if part.batch.workload.kind == "step")
        return (
            workload.kind == "start"
            and begun + queue.size >= workload.batch_size
            and all(job.returns for batch in steps for job in batch.jobs)
        )
