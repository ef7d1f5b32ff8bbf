"""`vlnse site build` and `try`, and their bundles behind a real server and a robot."""

import asyncio
import json
import math
import shutil
import signal
import subprocess

import pytest
import yaml

import vlnse
from benchmarks.building import ROOMS
from tests.commands import command_line, refusal, run, run_json
from tests.pictures.support import write_encoder
from tests.robot.simulated import SimulatedRobot
from tests.robot.support import ROOT, require_ros, run_with_ros, write_site
from tests.servers import serving, wait_until
from tests.understanding.support import write_sights_model, write_words_model
from vlnse.base.errors import InputError
from vlnse.commissioning.build import Options, build_site
from vlnse.commissioning.trial import read_cases, try_site
from vlnse.protocol.sources import BundleSource, Encoders
from vlnse_client import AsyncClient, BundleMismatch, Client, InvalidInput, UsageError
from vlnse_client.robot import Pilot, Settings, Site

EITHER = "Go to the kitchen or the library."


@pytest.fixture(scope="module")
def named(tmp_path_factory):
    """A site with names and no photos."""
    folder = write_site(tmp_path_factory.mktemp("named") / "the sité")
    built = run_json("vlnse", "site", "build", folder, "--words", write_words_model(folder.parent / "words"))
    assert (built["names"], built["photographed"], built["members"]) == (6, 0, 0)
    return folder


@pytest.fixture
def copy(named, tmp_path):
    return shutil.copytree(named, tmp_path / "site")


@pytest.fixture(scope="module")
def client(named):
    with serving(named / "best.bundle") as server, Client(server.address) as client:
        yield client


@pytest.fixture(scope="module")
def surveyed(named, tmp_path_factory):
    """Its build is killed among the photos, and run again."""
    models = tmp_path_factory.mktemp("surveyed")
    folder = shutil.copytree(named, models / "site")
    pilot = Pilot(SimulatedRobot(), Site.load(folder))
    pilot.survey(folder / "photos")
    assert pilot.wait().state == "surveyed"
    sights, encoder = write_sights_model(models / "sights"), write_encoder(models / "encoder")
    build = ["site", "build", folder, "--sights", sights, "--encoder", encoder, "--iterations", 10]
    with subprocess.Popen(command_line("vlnse", *build)) as process:
        wait_until(lambda: len(list(folder.glob("build/seen/*.npz"))) > 2, 200)
        process.kill()
    done = {path: path.stat().st_mtime_ns for path in folder.glob("build/seen/*.npz")}
    built = run_json("vlnse", *build)
    assert done == {path: path.stat().st_mtime_ns for path in done}
    assert (built["photographed"], built["members"]) == (len(Site.load(folder).positions), 3)
    return folder


def told(pilot, client, text):
    pilot.follow(client, text)
    return pilot.wait(60)


def edit_places(folder, change):
    places = yaml.safe_load((folder / "places.yaml").read_text())
    change(places["add"])
    (folder / "places.yaml").write_text(yaml.dump(places))


def test_a_robot_with_no_camera_makes_each_stop_with_one_goal(named, client):
    robot = SimulatedRobot()
    robot.photo = None
    status = told(Pilot(robot, Site.load(named)), client, "Go to the kitchn, then the library.")
    assert (status.state, status.understood, status.visited[1:]) == (
        "arrived",
        "stops",
        ("kitchen", "library"),
    )
    assert [goal[:2] for goal in robot.goals] == [
        ROOMS["kitchen"],
        ROOMS["library"],
    ] and "kitchen" in status.why


def test_when_unsure_it_stays_until_a_person_chooses(named, client):
    pilot = Pilot(robot := SimulatedRobot(), Site.load(named))
    status = told(pilot, client, EITHER)
    assert (status.state, status.reason, robot.goals) == ("needs_help", "unsure", [])
    assert [each.label for each in status.choices] == [
        "kitchen",
        "library",
    ] and "2: library" in status.message
    with pytest.raises(UsageError, match="from 1 to 2"):
        pilot.choose(0)
    pilot.choose(2)
    status = pilot.wait(60)
    assert (status.state, status.instruction, status.choices) == ("arrived", EITHER, ())
    assert [goal[:2] for goal in robot.goals] == [ROOMS["library"]]


@pytest.mark.parametrize("since", ["cancel", "stop", "move"])
def test_a_question_lapses(named, client, since):
    pilot = Pilot(robot := SimulatedRobot(), Site.load(named))
    told(pilot, client, EITHER)
    if since == "move":
        robot.at = (12.0, 6.2, 0.0)
        pilot.choose(1)
        assert "has moved 3.0 m" in pilot.wait(60).message
    else:
        pilot.cancel() if since == "cancel" else pilot.follow(client, "Stop.")
        status = pilot.wait(60)
        assert (status.state, status.reason, status.choices) == ("cancelled", None, ())
    with pytest.raises(UsageError, match="not waiting"):
        pilot.choose(1)
    assert not robot.goals


def test_a_shut_door_is_no_arrival_and_a_long_goal_has_longer(named, client):
    robot = SimulatedRobot()
    robot.close_door(2)  # the library's only one
    assert told(Pilot(robot, Site.load(named)), client, "library").reason == "unreachable"
    robot.at, robot.stuck = (*ROOMS["workshop"], 0.0), True
    status = told(Pilot(robot, Site.load(named), Settings(goal_timeout=0.1)), client, "library")
    assert float(status.message.split()[-2]) > 0.15 and robot.stops == 1


def test_all_three_interfaces_agree(named, client):
    async def asked():
        async with AsyncClient(client.addresses) as other:
            return await other.understand(EITHER, 9, 6.2, 0, episode_id="one")

    with vlnse.load(named / "best.bundle") as local:
        answers = [each.understand(EITHER, 9, 6.2, 0, episode_id="one") for each in (client, local)]
        assert answers[0] == answers[1] == asyncio.run(asked()) and len(answers[0].errands) == 2
        for each in (client, local):
            assert (each.describe().site, each.describe().members) == (Site.load(named).checksum, [])
            with pytest.raises(BundleMismatch, match="no members"):
                each.episode("Go to the kitchen.")
            with pytest.raises(BundleMismatch, match="other waypoints or names"):
                each.understand("kitchen", 9, 6.2, 0, site="another")
            for bad in [("kitchen", math.nan, 0, 0), ("kitchen", 9, 6.2, 90), ("go " * 9999, 9, 6.2, 0)]:
                with pytest.raises(InvalidInput):
                    each.understand(*bad)
    assert Site.load(named).checksum in run("vlnse-client", "describe", *client.addresses).stdout
    with pytest.raises(InputError, match="no members"):
        vlnse.load(named / "best.bundle", data=named, features="views.hdf5")


def test_a_renamed_place_reaches_a_running_robot(copy):
    with serving(copy / "best.bundle") as server, Client(server.address) as client:
        pilot = Pilot(robot := SimulatedRobot(), Site.load(copy))
        edit_places(copy, lambda added: added.update(studio=added.pop("office")))
        model = (copy / "build/words/text.onnx").stat().st_mtime_ns
        built = build_site(copy).manifest.id
        assert (copy / "build/words/text.onnx").stat().st_mtime_ns == model
        assert told(Pilot(robot, Site.load(copy)), client, "studio").reason == "refused" and not robot.goals
        server.process.send_signal(signal.SIGHUP)
        wait_until(lambda: client.describe().bundle == built)
        assert told(pilot, client, "studio").state == "arrived" and robot.at[:2] == ROOMS["office"]


def test_sites_share_their_models(named, copy):
    edit_places(copy, lambda added: added.pop("office"))
    encoders = Encoders()
    one, other = (
        BundleSource(each, "cpu", encoders).load()
        for each in (named / "best.bundle", build_site(copy).bundle)
    )
    assert one.id != other.id and one.contents.encoders == other.contents.encoders != {}
    assert one.site.models[0] is other.site.models[0]


def test_photos_add_pictures_of_the_choices_and_members_for_steps(surveyed):
    site, robot = Site.load(surveyed), SimulatedRobot()
    with serving(surveyed / "best.bundle") as server, Client(server.address) as client:
        photos = [each.photo for each in told(Pilot(robot, site), client, EITHER).choices]
        assert len(set(photos)) == 2 and all(each.startswith(b"\xff\xd8") for each in photos)
        assert client.understand("Turn left, pass the sofa and stop at the desk.", 9, 6.2, 0).kind == "route"
        status = told(Pilot(robot, site, Settings(mode="steps")), client, "Go to the kitchen.")
        assert status.understood is None and status.reason not in ("refused", "server", "error"), (
            status.message
        )


def test_a_place_is_added_without_photos_or_training(surveyed, tmp_path):
    folder = shutil.copytree(surveyed, tmp_path / "site")
    members = (folder / "build/members.bundle/manifest.json").read_text()
    edit_places(folder, lambda added: added.update(dock=[1.0, 6.2]))
    assert "no photos of dock" in run("vlnse", "site", "build", folder).stderr
    assert (folder / "build/members.bundle/manifest.json").read_text() == members
    with vlnse.load(folder / "best.bundle") as local:
        assert local.understand("Go to the dock.", 9, 6.2, 0).errands[0].goals[0].x == 1.0
        assert local.understand("Go past the sofa and stop at the desk.", 1, 6.2, 0).kind == "route"


def test_try_counts_every_start_beside_the_table(named, tmp_path):
    (sentences := tmp_path / "mine.yaml").write_text(
        "Go to the libary.: Library\nGo to the office, not the kitchen.: office\n"
        "Never enter the lounge.: none\n"
        f"{EITHER}: library\nThe kitchen, then the office.: kitchen > office\nGo to the lounge.: [3, 9.8]\n",
        encoding="utf-8-sig",
    )
    tried, starts = run_json("vlnse", "site", "try", named, sentences), len(Site.load(named).positions)
    counts = {key: tried["all"][key] / starts for key in ("runs", "right", "asked", "wrong", "offered")}
    assert counts == {"runs": 6, "right": 4, "asked": 1, "wrong": 1, "offered": 1}
    assert tried["all"]["table"]["asked"] == starts and tried["all"]["table"]["wrong"] > 3 * starts
    assert "Wrong: 'Go to the lounge.'" in run("vlnse", "site", "try", named, sentences).stdout


def test_a_threshold_is_raised_until_a_wrong_reading_is_asked_about(copy, tmp_path):
    (copy / "thresholds.yaml").write_text("use: 0\n")
    build_site(copy)
    (sentences := tmp_path / "mine.yaml").write_text("Go somewhere I can read and borrow books.: workshop\n")
    assert {each.outcome for each in try_site(copy, sentences)[0]} == {"wrong"}
    runs, thresholds = try_site(copy, sentences, set_thresholds=True)
    assert {each.outcome for each in runs} == {"asked"} and thresholds.use >= 0.7
    assert (
        json.loads((copy / "best.bundle/site/site.json").read_text())["thresholds"]["use"] == thresholds.use
    )


@pytest.mark.parametrize(
    ("content", "cause"),
    [("", "kinds|no sentences"), ("Go.: kichen", "Did you mean kitchen"), ("- [a, b, c, d]", "quote a text")],
)
def test_bad_sentences_are_named(named, tmp_path, content, cause):
    (sentences := tmp_path / "mine.yaml").write_text(content)
    layout = BundleSource(named / "best.bundle", "cpu").load().site.interpreter.places.layout
    with pytest.raises(InputError, match=cause):
        read_cases(sentences, layout)


def test_what_cannot_be_built_says_why_and_loses_nothing(copy, tmp_path):
    bundle = (copy / "best.bundle/manifest.json").read_text()
    with pytest.raises(InputError, match="Cannot load"):
        build_site(copy, Options(words=str(tmp_path)))
    (copy / "thresholds.yaml").write_text("thing: 70\n")
    with pytest.raises(InputError, match=r"thresholds\.yaml: thing"):
        build_site(copy)
    (copy / "thresholds.yaml").unlink()
    (copy / "floor.npz").unlink()  # as in a site of 0.2.0
    assert "vlnse site map" in refusal("vlnse", "site", "build", copy)
    assert (copy / "best.bundle/manifest.json").read_text() == bundle
    run("vlnse", "site", "map", copy / "office.yaml", "--out", copy)
    assert build_site(copy).manifest.id == json.loads(bundle)["id"]


def test_a_choice_over_ros(surveyed, tmp_path):
    require_ros()
    checks = ROOT / "tests" / "robot" / "inside" / "choice_checks.py"
    options = ["--noconftest", "-p", "no:cacheprovider", "--timeout=120", "--tb=short"]
    run_with_ros(tmp_path, "-m", "pytest", checks, *options, SITE=surveyed)
