"""What real servers record, replayed."""

import os
import resource
import threading
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest

import vlnse
from benchmarks.painting import make_picture_bundle, saved, scenery
from tests.commands import refusal, run_json
from tests.members import make_bundle
from tests.pictures.steps import with_panorama
from tests.pictures.support import write_encoder
from tests.recordings.support import changes, recorded_steps, recording, replayed_exactly
from tests.servers import serving, wait_until
from tests.serving.episodes import FAULTY, Script, make_script, play
from tests.serving.faulty_server import SLOW
from vlnse.base.errors import InputError
from vlnse.bundle.scripts import random_walk
from vlnse.evaluation.remote import to_client
from vlnse.pictures.torch_encoder import load_encoder
from vlnse.protocol.sources import BundleSource
from vlnse.recordings.episodes import Recordings
from vlnse.recordings.replay import replay
from vlnse.report.recorded import report_recordings
from vlnse_client import Client, DeadlineExceeded, InvalidInput, VlnseError


def test_a_killed_servers_recordings_replay_with_every_decision_the_same(bundle, other_bundle, tmp_path):
    folder, got = tmp_path / "kept", {}

    def robot(client, first):
        with suppress(VlnseError):
            for seed in range(first, 10**6, 4):
                script, got[str(seed)] = make_script(seed), []
                with client.episode(script.text, episode_id=str(seed)) as episode:
                    for seen in script.observations:
                        got[str(seed)].append(episode.step(seen))

    settings = os.environ | {"VLNSE_RECORD": str(folder)}
    with serving(bundle, env=settings) as server, Client(server.address, retries=0) as client:
        robots = [threading.Thread(target=robot, args=(client, first)) for first in range(4)]
        for each in robots:
            each.start()
        try:
            wait_until(lambda: (recorded_steps(folder) or 0) > 200)
        finally:
            server.process.kill()
        for each in robots:
            each.join()

    # Once in a while the kill comes in the middle of a write.
    found = run_json("vlnse", "replay", folder, "--bundle", bundle, "--min-agreement", 1, "--allow-damage")
    assert len(found["damage"]) <= 1 and not found["left_out"]
    assert (found["agreement"], found["changes"], found["refused"]) == (1, [], [])
    assert found["steps"] == replayed_exactly(bundle, folder)[1] > 200

    # Another bundle changes just the decisions that it would have answered otherwise.
    expected, other = [], vlnse.load(other_bundle)
    for episode in Recordings([folder]):
        theirs = play(other, make_script(int(episode.name)))
        for number, (step, new) in enumerate(zip(episode.steps, theirs, strict=False), 1):
            if number <= len(got[episode.name]):
                assert list(step.decision.scores) == got[episode.name][number - 1].scores.tolist()
            if (
                step.decision.choice != new.choice
                and max(step.decision.scores) - step.decision.scores[new.choice] > 1e-4
            ):
                expected.append((episode.name, number, new.candidate))
    found = changes(other_bundle, folder)
    assert [(each.episode, each.step, each.replayed.place) for each in found.changes] == expected != []
    assert found.agreement == pytest.approx(1 - len(expected) / found.steps)
    assert "--min-agreement is 1" in refusal(
        "vlnse", "replay", folder, "--bundle", other_bundle, "--min-agreement", 1
    )


def test_take_backs_refusals_and_reused_ids(bundle, tmp_path):
    script = make_script(1)
    first, second, *rest = script.observations
    with recording(bundle, tmp_path, **FAULTY) as server, Client(server.address) as client:
        with client.episode(script.text, episode_id="job") as episode:
            got = [episode.step(first)]
            with pytest.raises(DeadlineExceeded):
                episode.step(replace(second, heading=SLOW), timeout=0.1)
            got.append(episode.step(second))
            with pytest.raises(InvalidInput):
                episode.step(replace(first, heading=90))
            got += map(episode.step, rest)
        play(client, Script(script.text, rest), episode_id="job", max_moves=1)
    episode, again = Recordings([tmp_path])
    assert [list(step.decision.scores) for step in episode.steps] == [each.scores.tolist() for each in got]
    assert [each[:2] for each in episode.incidents] == [(2, "taken_back"), (3, "refused")]
    assert (again.name, len(again.steps), again.outcome) == ("job (2)", 3, "move_limit")
    assert replayed_exactly(bundle, tmp_path) == (2, 8)


def test_replicas_join_by_id_and_keep_the_answers_that_the_robot_got(bundle, other_bundle, tmp_path):
    script = make_script(2, steps=6)
    with recording(bundle, tmp_path / "a") as one, recording(other_bundle, tmp_path / "b") as two:
        servers = {one.events("ready")[0]["bundle"]: one, two.events("ready")[0]["bundle"]: two}
        with Client([one.address, two.address]) as client, client.episode(script.text) as episode:
            got = [episode.step(seen) for seen in script.observations[:3]]
            wait_until(lambda: recorded_steps(tmp_path) == 3)
            servers[episode.bundle].process.kill()
            servers[episode.bundle].process.wait()
            got += map(episode.step, script.observations[3:])
        survivor = servers[episode.bundle]
        wait_until(lambda: survivor.events("episode"))
    [line] = survivor.events("episode")
    assert (line["episode"], line["steps"], line["resent"]) == (episode.id, 6, 3)
    assert {each.episode_id for each in got} == {episode.id} and len({each.bundle for each in got}) == 2

    for folders in ([tmp_path], [tmp_path / "b", tmp_path / "a"]):
        [joined] = Recordings(folders)
        assert [list(step.decision.scores) for step in joined.steps] == [each.scores.tolist() for each in got]
        assert joined.incidents == [(4, "failover", "")]
    # The second replica's recording alone has every observation.
    own, folder = (bundle, "a") if survivor is one else (other_bundle, "b")
    assert replayed_exactly(own, tmp_path / folder) == (1, 6)


@pytest.mark.parametrize("arch", ["duet", "hamt"])
def test_members_with_a_map_or_a_history(arch, bundle, tmp_path):
    served, random = make_bundle(tmp_path, members=1, archs=[arch]), np.random.default_rng(0)
    with recording(served, tmp_path / "kept") as server, Client(server.address) as client:
        got = []
        for _ in range(6):
            walk = [
                to_client(seen, client.describe()) for seen in random_walk(random, 32, [3, 4, 2, 3], True)
            ]
            got += play(client, Script("walk past the sofa", walk), max_moves=3)
    assert (
        any(len(each.path) > 1 for each in got)
        == any(each.stop and each.path for each in got)
        == (arch == "duet")
    )
    assert replayed_exactly(served, tmp_path / "kept") == (6, 24)
    unlike = changes(bundle, tmp_path / "kept")  # members of another kind can be compared too
    assert (unlike.steps, unlike.refused) == (24, [])

    shown = report_recordings(Recordings([tmp_path / "kept"]), 6, []).viewer.episodes[::-1]
    drawn = [(each, step) for each in shown for step in each.steps]
    for (episode, step), decision in zip(drawn, got, strict=True):
        assert [episode.map.viewpoints[each] for each in step.path] == decision.path
    places = [shown[-1].map.viewpoints[shown[-1].ensemble.viewpoints[step.at]] for step in shown[-1].steps]
    assert places == [seen.viewpoint for seen in walk]

    with recording(bundle, tmp_path / "plain") as server, Client(server.address) as client:
        play(client, make_script(0))
    with pytest.raises(InputError, match=r"None of the recorded episodes .* needs the panorama"):
        changes(served, tmp_path / "plain")
    mixed = changes(served, tmp_path)  # an episode that would be refused counts against the bundle
    assert (mixed.steps, mixed.changed_steps, [each.step for each in mixed.refused]) == (29, 5, [1])


def test_pictures_are_kept_only_on_request_and_then_suit_another_encoder(tmp_path):
    served, other = (
        make_picture_bundle(
            tmp_path / f"bundle-{seed}", load_encoder(str(write_encoder(tmp_path / str(seed), seed))).spec
        )
        for seed in (0, 1)
    )
    photos = [saved(scenery(64, 32, seed=seed)) for seed in range(3)]
    script = Script("walk past the sofa", [with_panorama(each) for each in photos])
    for name, flags in (("features", []), ("pictures", ["--record-pictures"])):
        with recording(served, tmp_path / name, *flags) as server, Client(server.address) as client:
            play(client, script)
            with client.episode(script.text) as episode, pytest.raises(InvalidInput):
                episode.step(replace(script.observations[0], heading=90))
        stored = b"".join(each.read_bytes() for each in (tmp_path / name).iterdir())
        assert [each in stored for each in photos] == [bool(flags)] * 3
        assert replayed_exactly(served, tmp_path / name) == (1, 3)
    with pytest.raises(InputError, match="different picture encoders"):
        changes(other, tmp_path / "features")
    [replayed] = replay(BundleSource(other, "cpu").load(), Recordings([tmp_path / "pictures"]), None)
    for outcome, decision in zip(replayed.outcomes, play(vlnse.load(other), script), strict=True):
        np.testing.assert_allclose(outcome.scores, decision.scores, atol=1e-5)


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux's prlimit")
def test_a_full_disk_costs_recordings_and_no_episode(bundle, tmp_path):
    lost = 'vlnse_recordings_lost_total{cause="write_failed"}'
    with recording(bundle, tmp_path) as server, Client(server.address) as client:
        play(client, make_script(0), episode_id="before")
        wait_until(lambda: recorded_steps(tmp_path) == 5 and next(iter(Recordings([tmp_path]))).outcome)
        room = next(tmp_path.iterdir()).stat().st_size + 100  # so that a write stops halfway
        limits = resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (room, resource.RLIM_INFINITY))
        assert [len(play(client, make_script(seed))) for seed in range(3)] == [5] * 3
        wait_until(lambda: server.metrics()[lost] == 3 and len(server.events("episode")) == 4)
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, limits)
        play(client, make_script(0), episode_id="after")
        assert len(server.events("recording_lost")) == 1
    assert [(each.name, len(each.steps)) for each in Recordings([tmp_path])] == [("before", 5), ("after", 5)]


def test_a_lower_limit_logs_each_recording_that_it_deletes(bundle, tmp_path):
    old = [tmp_path / f"2026010{day}T000000Z-0123abcd.vlnrec" for day in (1, 2, 3)]
    for number, each in enumerate(old):
        each.write_bytes(bytes(600_000))
        os.utime(each, (number, number))
    with recording(bundle, tmp_path, "--record-mb", 1) as server, Client(server.address) as client:
        play(client, make_script(0))
        lines = [
            f"Deleted the old recording {each} (600000 bytes), to stay within --record-mb." for each in old
        ]
        wait_until(lambda: [len(server.events(each)) for each in lines] == [1, 1, 0])
    assert [each.exists() for each in old] == [False, False, True]


def test_the_queue_counts_against_memory_and_a_bad_folder_is_refused(bundle, tmp_path):
    budgets = []
    for flags in ([], ["--record", tmp_path, "--record-pictures"]):
        with serving(bundle, "--memory-mb", 1000, *flags) as server:
            budgets.append(server.metrics()["vlnse_episode_memory_budget_bytes"] / 2**20)
    assert budgets[0] - budgets[1] > 64
    (tmp_path / "file").touch()
    assert "Cannot record into" in refusal("vlnse-server", "--bundle", bundle, "--record", tmp_path / "file")
