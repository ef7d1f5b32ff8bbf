"""The scheduler alone, in simulated time."""

import heapq
import itertools
import random

import pytest

from vlnse_server.scheduler import (
    LONGEST_GATHER,
    LONGEST_REST,
    PART_SECONDS,
    STUCK_PATIENCE,
    Job,
    Scheduler,
    Workload,
)

MAX_PIXELS = 30


def drain(scheduler, now=0.0):
    return list(iter(lambda: scheduler.next_part(now), None))


def quick(kind, parts=1, max_size=10):
    """A workload that has been measured, and whose batches only `max_size` bounds."""
    return Workload(kind, parts, 1, max_size, None, recent_seconds=1e-6, recent_size=1)


class Simulation:
    """Owners that never stop asking: each has a number of jobs out, and replaces each that is done."""

    def __init__(self, seed):
        self.random = draw = random.Random(seed)
        self.cores, self.members = draw.choice([1, 2, 4, 16]), draw.choice([1, 2, 3, 4, 8])
        self.scheduler, self.now = Scheduler(self.cores), 0.0
        self.events, self.order = [], itertools.count()
        width = self.cores / min(self.cores, self.members)
        self.seconds = {  # of a part: fixed, and for each unit of its batch's size
            Workload("step", self.members, width, 32, None): (0.007, draw.choice([0.002, 0.05])),
            Workload("start", self.members, width, 320, None): (0.015, 0.0007),
            Workload("decode", 1, 1, MAX_PIXELS, None): (0.001, 0.01),
            Workload("encode", 1, self.cores, 4, None): (0.002, draw.choice([0.01, 0.1])),
        }
        self.steps, self.starts, self.decodes, self.encodes = self.seconds
        self.owners = {}
        for workload, most in zip(self.seconds, (80, 2, 5, 5), strict=True):
            self.owners[workload] = draw.randint(1, most)
            for owner in range(self.owners[workload]):
                for _ in range(1 if workload is self.steps else draw.choice([1, 64])):
                    self.later(draw.random(), self.submit, workload, owner)
        self.taken = dict.fromkeys(self.seconds, 0)  # jobs so far
        self.other_ended = 0.0
        self.waiting = {}  # by workload and owner: its jobs, and `taken` and the time when its turn began

    def later(self, seconds, *event):
        heapq.heappush(self.events, (self.now + seconds, next(self.order), event))

    def submit(self, workload, owner):
        size = {"start": self.random.randint(5, 80), "decode": self.random.randint(1, 20)}.get(
            workload.kind, 1
        )
        self.scheduler.add(
            Job(
                workload,
                owner,
                size,
                alone=workload is self.decodes,
                returns=owner % 2 == 0 and workload in (self.steps, self.starts),
            )
        )
        self.waiting.setdefault((workload, owner), [0, self.taken[workload], self.now])[0] += 1

    def end(self, part):
        self.scheduler.end(part, self.now)
        batch = part.batch
        if batch.workload is not self.steps:
            self.other_ended = self.now
        if batch.parts_ended == batch.workload.parts:
            self.later(max(0, self.scheduler.gather_until - self.now) + 1e-9, int)
            for job in batch.jobs:
                thinks = batch.workload is self.steps and not job.returns
                self.later(
                    self.random.random() * (2 if thinks else 0.003), self.submit, batch.workload, job.owner
                )

    def begin(self, part):
        batch, workload = part.batch, part.batch.workload
        fixed, each = self.seconds[workload]
        if len(batch.jobs) > 1:  # sized by what it costs
            assert (
                batch.size <= workload.max_size
                and each * (batch.size - batch.jobs[-1].size) <= 1.25 * PART_SECONDS
            )
        for job in batch.jobs if part.index == 0 else ():
            count, taken, _ = self.waiting.pop((workload, job.owner))
            # Its turn came before anybody's second.
            assert self.taken[workload] - taken < self.owners[workload]
            self.taken[workload] += 1
            if count > 1:
                self.waiting[workload, job.owner] = [count - 1, self.taken[workload], self.now]
        self.later((fixed + each * batch.size) * self.random.uniform(0.9, 1.1), self.end, part)

    def check(self):
        scheduler = self.scheduler
        running = {
            workload: [p for p in scheduler.running if p.batch.workload is workload]
            for workload in self.seconds
        }
        others = [part for part in scheduler.running if part not in running[self.steps]]
        # A step waits only for other steps, or for the moment in which they gather.
        if scheduler.queues["step"].count and not running[self.steps]:
            assert self.now < scheduler.gather_until <= self.now + LONGEST_GATHER + 1e-9
        if not others and any(scheduler.queues[kind].count for kind in ("start", "decode", "encode")):
            assert running[self.steps] or self.now < scheduler.gather_until  # no core is idle for nothing
            assert self.now < self.other_ended + LONGEST_REST
        for parts in (running[self.steps], others):
            assert sum(part.batch.workload.cores for part in parts) <= self.cores + 1e-3
        assert scheduler.running_size("decode") <= MAX_PIXELS

    def run(self, seconds):
        while self.now < seconds:
            before = self.now
            self.now, _, (action, *arguments) = heapq.heappop(self.events)
            assert not self.scheduler.is_hung(self.now - before, hang_seconds=0.3)
            action(*arguments)
            for part in drain(self.scheduler, self.now):
                self.begin(part)
            self.check()


@pytest.mark.parametrize("seed", range(30))
def test_under_endless_load_nothing_starves_and_steps_wait_only_for_steps(seed):
    simulation = Simulation(seed)
    simulation.run(seconds=60)
    assert min(simulation.taken.values()) > 10
    # The worst case: three kinds share one slot, in which two owners' starts each need eight parts.
    assert all(
        simulation.now - since < 48 * (PART_SECONDS + LONGEST_REST)
        for *_, since in simulation.waiting.values()
    )


def test_kinds_that_always_have_work_get_equal_time_beside_endless_steps():
    scheduler, steps, had = Scheduler(1), quick("step"), {"start": 0.0, "encode": 0.0}
    scheduler.add(Job(steps, "robot", 1))
    for kind, _ in itertools.product(had, range(400)):
        scheduler.add(Job(quick(kind), kind, 1))
    now = 0.0
    while now < 50:
        [part] = [each for each in drain(scheduler, now) if each.batch.workload is not steps]
        seconds = {"start": 0.01, "encode": 0.2}[part.batch.workload.kind]
        scheduler.end(part, now := now + seconds)
        had[part.batch.workload.kind] += seconds
        assert not drain(scheduler, now)
        now += LONGEST_REST
    assert had["start"] == pytest.approx(had["encode"], abs=0.21)


def test_batches_keep_to_one_bundle_and_owners_take_turns():
    scheduler, old, new = Scheduler(1), quick("start"), quick("start")
    jobs = [
        (old, "a", 4),
        (new, "b", 4),
        (old, "c", 4),
        (old, "a", 1),
        (old, "d", 4),
        (new, "e", 50),
        (old, "x", 1),
    ]
    for job in (jobs := [Job(*job) for job in jobs]):
        scheduler.add(job)
    scheduler.withdraw(jobs[-1])
    batches = []
    while parts := drain(scheduler):
        batches.append("".join(job.owner for job in parts[0].batch.jobs))
        scheduler.end(parts[0], 0.0)
    assert batches == ["ac", "b", "da", "e"]


def test_one_long_instruction_does_not_pad_a_hundred_short_ones():
    scheduler, starts = Scheduler(1), quick("start", max_size=320)
    for size in (200, *[3] * 100):
        scheduler.add(Job(starts, "new", size))
    counts = []
    while parts := drain(scheduler):
        counts.append(len(parts[0].batch.jobs))
        scheduler.end(parts[0], 0.0)
    assert counts == [6, 95]


def test_a_full_batch_takes_a_free_core_at_once_and_a_small_one_gathers():
    scheduler, steps = Scheduler(2), Workload("step", 2, 1, 3, None, recent_seconds=1e-6, recent_size=10)
    scheduler.add(Job(steps, "a", 1, returns=True))
    first, second = drain(scheduler)
    scheduler.add(Job(steps, "b", 1))
    scheduler.end(first, 0.02)
    scheduler.end(second, 0.02)
    assert not drain(scheduler, 0.021)
    scheduler.add(Job(steps, "a", 1))
    first, second = drain(scheduler, 0.022)
    assert len(first.batch.jobs) == 2

    scheduler.end(first, 0.04)
    for owner in "cde":
        assert not drain(scheduler, 0.04)
        scheduler.add(Job(steps, owner, 1))
    assert len(drain(scheduler, 0.04)) == 1


@pytest.mark.parametrize(
    ("returns", "tokens", "parts"), [(True, 10, 2), (True, 9, 1), (False, 10, 1)], ids=["all", "few", "robot"]
)
def test_a_backlog_of_starts_gets_all_cores_beside_simulators_but_not_beside_a_robot(returns, tokens, parts):
    scheduler, steps = Scheduler(2), quick("step", parts=2)
    scheduler.add(Job(steps, "simulator", 1, returns=True))
    scheduler.add(Job(steps, "other", 1, returns=returns))
    assert len(drain(scheduler)) == 2
    scheduler.add(Job(quick("start", parts=4), "new", tokens))
    assert len(drain(scheduler)) == parts


def test_hung_means_that_nothing_ends_or_that_one_part_never_does():
    scheduler = Scheduler(2)
    assert not scheduler.is_hung(100, hang_seconds=1)
    scheduler.add(Job(quick("step"), "stuck", 1))
    [stuck] = drain(scheduler)
    assert [scheduler.is_hung(0.6, hang_seconds=1) for _ in range(2)] == [False, True]
    verdicts = []
    for _ in range(STUCK_PATIENCE):
        scheduler.add(Job(quick("start"), "sound", 1))
        scheduler.end(*drain(scheduler), 0.0)
        verdicts.append(scheduler.is_hung(0.9, hang_seconds=1))
    assert verdicts == [False, False, False, True]
    scheduler.end(stuck, 0.0)
    assert not scheduler.is_hung(0.9, hang_seconds=1)


def test_a_batch_does_not_wait_for_an_episode_that_has_ended():
    scheduler, steps = Scheduler(1), Workload("step", 1, 1, 32, None, recent_seconds=0.001, recent_size=1)
    for owner in "ab":
        scheduler.add(Job(steps, owner, 1, returns=True))
    [part] = drain(scheduler, 0.0)
    scheduler.end(part, 0.001)
    scheduler.add(Job(steps, "a", 1, returns=True))
    assert not drain(scheduler, 0.0011)
    scheduler.expect_one_fewer()
    assert len(drain(scheduler, 0.0012)) == 1


def test_a_bundle_with_a_long_queue_holds_up_another_for_one_batch():
    scheduler, busy, quiet = Scheduler(1), quick("step"), quick("step")
    for owner in range(500):
        scheduler.add(Job(busy, owner, 1))
    scheduler.add(Job(quiet, "robot", 1))
    order = []
    while parts := drain(scheduler):
        order.append(parts[0].batch.workload)
        scheduler.end(parts[0], 0.0)
    assert order.index(quiet) == 1 and len(order) == 51
