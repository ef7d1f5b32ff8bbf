"""The robot stops when it should, and its state never hides that it may be driving."""

import json
import math
import random
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import pytest

from tests.robot.support import ROOT, Script, move
from tests.servers import wait_until
from vlnse_client import Client
from vlnse_client.robot import NeedsHelp, Photo, Pilot, Pose, Settings, Site
from vlnse_client.robot.words import asks_to_stop

HALL = Site(
    Path(),
    "hall",
    {"a": (0, 0), "b": (2, 0), "c": (4, 0)},
    {"a": ["b"], "b": ["a", "c"], "c": ["b"]},
    {},
)


class FaultyRobot:
    """Each call fails with the chance that `faults` gives it, before or after it has done its work."""

    def __init__(self, seed=0, polls=math.inf, **faults):
        self.random, self.polls, self.faults = random.Random(seed), polls, faults
        self.at, self.goal, self.goals, self.stops, self.overlaps = (0, 0, 0), None, 0, 0, 0

    def _fails(self, call):
        return self.random.random() < self.faults.get(call, 0)

    def _maybe_raise(self, call):
        if self._fails(call):
            raise self.random.choice([OSError("bus"), NeedsHelp("unreachable", "No."), SystemExit(1)])

    def now(self):
        self._maybe_raise("now")
        return math.nan if self._fails("now") else time.time()

    def pose(self):
        self._maybe_raise("pose")
        values = [*self.at, time.time()]
        if self._fails("nan"):
            values[self.random.randrange(4)] = math.nan
        return None if self._fails("pose") else Pose(*values)

    def photo(self):
        self._maybe_raise("photo")
        return None if self._fails("photo") else Photo(b"jpeg", time.time())

    def start_driving(self, *goal):
        self._maybe_raise("start")
        self.overlaps += self.goal is not None
        self.goal, self.goals, self._left = goal, self.goals + 1, self.polls * self.random.random()
        self._maybe_raise("started")

    def arrived(self):
        self._maybe_raise("arrived")
        self._left -= 1
        if self._left > 0:
            return None
        reached = not self._fails("arrived")
        self.at, self.goal = self.goal if reached else self.at, None
        return reached

    def stop(self):
        self.stops += 1
        self._maybe_raise("stop")
        self.goal = None
        self._maybe_raise("stopped")


def driving(robot):
    (pilot := Pilot(robot, HALL)).follow(Script(move("b")), "Go.")
    wait_until(lambda: robot.goal)
    return pilot


STOPS = [
    *("Stop.", "Stop!", "Wait here.", "stop", "STOP!!!", "stooop", "Please stop right now", "Robot, halt."),
    *("Stay where you are.", "Don\u2019t move", "Hold on a second", "Cancel that", "No no no, stop!"),
    *(
        "Stop, there is a step in front of you!",
        "Could you wait a moment?",
        "Stand still.",
        "Abort the mission",
    ),
]


@pytest.mark.parametrize("words", STOPS)
def test_a_call_to_stop_needs_no_server(words):
    pilot = driving(robot := FaultyRobot())
    (gone := Client("localhost:50051")).close()  # any call on it would raise
    pilot.follow(gone, words)
    status = pilot.wait(30)
    assert (status.state, status.instruction, robot.goal, robot.goals) == ("cancelled", words, None, 1)


@pytest.mark.parametrize(
    "words",
    [
        "Stop at the kitchen.",
        "Wait by the sofa",
        "Go straight. Stop.",
        "Stop after 3 metres.",
        "Bus stop",
        "",
    ],
)
def test_an_errand_is_no_call_to_stop(words):
    assert not asks_to_stop(words)


def test_no_instruction_of_r2r_is_a_call_to_stop(reference):
    entries = [each for file in reference.glob("r2r/R2R_*.json") for each in json.loads(file.read_text())]
    texts = [text for entry in entries for text in entry["instructions"]]
    assert len(texts) > 20_000 and not list(filter(asks_to_stop, texts))


def test_a_stop_that_failed_is_said_and_tried_again_before_anything_else():
    pilot = driving(robot := FaultyRobot(stop=1))
    for order in (pilot.cancel, pilot.cancel, lambda: pilot.follow(Script(move("b")), "Go on.")):
        tries = robot.stops
        order()
        status = pilot.wait(30)
        assert (status.state, status.reason, robot.goals) == ("needs_help", "not_stopped", 1)
        assert robot.stops > tries
    robot.faults = {}
    pilot.cancel()
    status = pilot.wait(30)
    assert (status.state, status.reason, robot.goal) == ("cancelled", None, None)


@pytest.mark.parametrize("seed", range(6))
def test_a_pose_that_turns_to_nan_in_any_field_stops_the_robot(seed):
    pilot = driving(robot := FaultyRobot(seed))
    robot.faults = {"nan": 1}
    assert (pilot.wait(30).reason, robot.goal) == ("stale_pose", None)


def test_an_error_after_the_goal_was_handed_over_stops_the_robot():
    (pilot := Pilot(robot := FaultyRobot(started=1), HALL)).follow(Script(move("b")), "Go.")
    assert (pilot.wait(30).state, robot.goals, robot.goal) == ("needs_help", 1, None)


PROGRAM = """
import signal, sys, threading, time
from vlnse_client.robot import Photo, Pilot, Pose, Site

class Robot:
    now = staticmethod(time.time)
    def pose(self): return Pose(1, 0, 0, time.time())
    def start_driving(self, *goal): threading.Timer(0.1, print, ["driving"]).start()
    def arrived(self): return None
    def stop(self): time.sleep(0.1); print("stopped")

signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)
pilot = Pilot(Robot(), Site(None, "hall", {"a": (0, 0)}, {"a": []}, {}))
pilot.survey(sys.argv[1])
"""
CAUGHT = (
    "try: pilot.wait()\nexcept KeyboardInterrupt: print('caught'); pilot.cancel(); print(pilot.wait().state)"
)


@pytest.mark.parametrize(
    ("ending", "number", "said"),
    [
        ("pilot.wait()", signal.SIGINT, ["stopped"]),
        ("pilot.wait()", signal.SIGTERM, ["stopped"]),
        ("pilot.wait()", signal.SIGHUP, ["stopped"]),
        (CAUGHT, signal.SIGINT, ["stopped", "caught", "cancelled"]),
        ("time.sleep(60)", signal.SIGINT, ["stopped"]),
        ("input(); 1 / 0", None, ["stopped"]),
    ],
)
def test_a_program_that_ends_stops_its_robot(tmp_path, ending, number, said):
    command = [sys.executable, "-u", "-c", PROGRAM + ending, tmp_path]
    with subprocess.Popen(
        command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as program:
        assert program.stdout.readline() == "driving\n"
        if number:
            program.send_signal(number)
        assert program.communicate("\n", 30)[0].split() == said


def is_truthful(status, robot_drives):
    return not robot_drives or status.state in ("driving", "surveying") or status.reason == "not_stopped"


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # a signal within a finaliser
@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(each, marks=pytest.mark.slow) for each in range(4, 40))]
)
def test_the_state_never_hides_a_driving_robot(seed, tmp_path):
    calls = dict.fromkeys(["now", "pose", "nan", "photo"], 0.005) | dict.fromkeys(
        ["start", "started", "arrived"], 0.05
    )
    robot, choose = FaultyRobot(seed, polls=4, **calls, stop=0.5, stopped=0.2), random.Random(seed)
    lies, seen, armed = [], Counter(), False

    def report(status):
        seen[status.reason or status.state] += 1
        if not is_truthful(status, robot.goal):
            lies.append(status)
        if robot.random.random() < 0.05:
            raise RuntimeError("the listener is faulty too")

    def on_signal(*_):
        seen["signals"] += 1
        if seen["signals"] % 2:
            pilot.cancel()
        elif armed:
            raise KeyboardInterrupt

    def send_signals(pauses):
        while not ending.wait(pauses.uniform(0, 0.12)):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    camera = ["panorama", "forward"][seed % 2]
    pilot, ending = Pilot(robot, HALL, Settings(camera=camera), report), threading.Event()
    orders = [
        pilot.cancel,
        lambda: pilot.follow(Script(), "Stop."),
        lambda: pilot.survey(tmp_path / str(choose.random())),
        *[lambda: pilot.follow(Script(move("b"), choose.choice([move("c", "b", "a"), OSError()])), "Go.")]
        * 4,
    ]
    handler = signal.signal(signal.SIGUSR1, on_signal)
    (sender := threading.Thread(target=send_signals, args=[random.Random(seed)])).start()
    try:
        for _ in range(80):
            with suppress(KeyboardInterrupt):
                try:
                    armed = True
                    choose.choice(orders)()
                    for seconds in (0, choose.choice([0, 0.02, 0.1]), 0):
                        goal = robot.goal
                        status = pilot.wait(seconds)
                        if not is_truthful(status, goal and goal is robot.goal):
                            lies.append(status)
                finally:
                    armed = False
    finally:
        ending.set()
        sender.join()
        signal.signal(signal.SIGUSR1, handler)
    assert (lies, robot.overlaps) == ([], 0)
    assert robot.goals >= 10 and seen["cancelled"] and seen["signals"], seen
    robot.faults = {}
    pilot.cancel()
    assert (pilot.wait(30).reason != "not_stopped", pilot.busy, robot.goal) == (True, False, None)
