"""Pictures through the real server."""

import asyncio
import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from benchmarks.painting import make_picture_bundle, saved, scenery
from tests.members import make_bundle
from tests.pictures.steps import SHOWING, scores, with_features, with_panorama
from tests.pictures.support import turned
from tests.servers import serving, wait_until
from tests.serving.episodes import Script, play, point, port_of, reload
from vlnse.pictures.projection import cut_panorama
from vlnse_client import AsyncClient, Candidate, Client, InvalidInput, observation_from_pose

PHOTO = scenery(64, 32)
ENCODED = 'vlnse_batch_size_sum{kind="encode"}'


@pytest.fixture
def client(picture_server):
    with Client(picture_server.address) as connected:
        yield connected


def test_describe_names_the_encoder_and_its_limits(client, encoder_folder):
    described = client.describe()
    assert described.encoder == encoder_folder.name
    assert described.limits.max_picture_pixels == 8192 * 4096
    assert described.limits.max_message_bytes == 32 * 2**20


def test_a_panorama_scores_as_its_features_do_and_costs_only_its_candidates_views(
    client, picture_server, photos, views
):
    before = picture_server.metrics()[ENCODED]
    found = scores(client, with_panorama(photos / "hall.png"), with_panorama(str(photos / "küche.JPG")))
    assert picture_server.metrics()[ENCODED] - before == 2 * len(set(SHOWING))
    hall, kitchen = (with_features(views.panorama("flat", name)) for name in ("hall", "küche"))
    np.testing.assert_allclose(found, scores(client, hall, kitchen), atol=1e-4)
    assert np.abs(found - scores(client, kitchen, hall)).max() > 1e-2


def test_a_turned_camera_that_declares_its_heading_gives_the_same_scores(client, photos):
    hall = Image.open(photos / "hall.png")
    expected = scores(client, with_panorama(saved(hall)))
    for columns in (60, 7, -333):
        photo, heading = np.asarray(turned(hall, columns)), math.radians(columns / 2)
        np.testing.assert_allclose(scores(client, with_panorama(photo, heading)), expected, atol=1e-4)
    assert np.abs(scores(client, with_panorama(photo, 0.0)) - expected).max() > 1e-2


def test_candidates_may_bring_pictures_or_features_of_their_own(client, photos, views):
    plain = with_features(views.panorama("flat", "hall"))
    cut = cut_panorama(Image.open(photos / "hall.png"), 0.0, SHOWING)
    pictured = [
        replace(each, features=None, picture=saved(view))
        for each, view in zip(plain.candidates, cut, strict=True)
    ]
    panorama = with_panorama(photos / "hall.png")
    mixed = [panorama.candidates[0], pictured[1], plain.candidates[2], *pictured[3:]]
    found = scores(client, replace(plain, candidates=pictured), replace(panorama, candidates=mixed))
    np.testing.assert_allclose(found, scores(client, plain, plain), atol=1e-4)


def test_robots_that_share_batches_get_their_own_results(picture_server, photos, views):
    damaged = bytearray((photos / "hall.png").read_bytes())
    damaged[100:200] = bytes(100)  # only decoding finds this
    files = {"hall": photos / "hall.png", "küche": photos / "küche.JPG", "damaged": damaged}
    names = list(files) * 4

    async def robot(client, name):
        async with client.episode("Go.") as episode:
            return await episode.step(with_panorama(files[name]))

    async def fleet():
        async with AsyncClient(picture_server.address) as client:
            return await asyncio.gather(*(robot(client, name) for name in names), return_exceptions=True)

    for name, result in zip(names, asyncio.run(fleet()), strict=True):
        if name == "damaged":
            assert isinstance(result, InvalidInput) and "damaged" in str(result)
        else:
            np.testing.assert_allclose(result.features, views.panorama("flat", name)[SHOWING], atol=1e-4)


def test_bad_pictures_are_refused_and_the_episode_goes_on(client, tmp_path):
    good = with_panorama(saved(PHOTO))
    faults = [
        (with_panorama(saved(PHOTO), None), "needs panorama_heading"),
        (with_panorama(saved(PHOTO), 90.0), "degrees"),
        (with_panorama(saved(PHOTO), math.nan), "finite"),
        (replace(good, heading=math.nan), "finite"),
        (replace(good, panorama=np.zeros((36, 32))), "both panorama features"),
        (with_panorama(saved(PHOTO, "JPEG")[:-50]), "cut off"),
        (with_panorama(saved(PHOTO, "WEBP")), "neither a JPEG nor a PNG"),
        (with_panorama(saved(PHOTO.resize((64, 48)))), "not 2:1"),
        (with_panorama(saved(Image.new("1", (8400, 4200)))), "limit is 33,554,432"),
        (with_panorama(bytes(33 * 2**20)), "scale them down"),
        (with_panorama(b""), "empty"),
        (with_panorama(tmp_path / "absent.jpg"), "absent.jpg"),
        (with_panorama(np.zeros((32, 64, 3))), "float64"),
        (with_panorama(np.zeros((3, 32, 64), np.uint8)), r"shape \(3, 32, 64\)"),
        (with_panorama(0.5), "not float"),
        (with_panorama(None), "needs features or a picture"),
        (replace(good, candidates=[Candidate("a", 0, 0, np.zeros(32), saved(PHOTO))]), "both features"),
        (replace(good, candidates=[Candidate("a", 0, 0, picture=b"GIF89a")]), "candidate 'a' is neither"),
        (replace(good, candidates=[Candidate(str(n), 0, 0) for n in range(65)]), "65 candidates"),
    ]
    with client.episode("Pass the sofa and stop.") as episode:
        for observation, reason in faults:
            with pytest.raises(InvalidInput, match=reason):
                episode.step(observation)
        np.testing.assert_allclose(episode.step(good).scores, scores(client, good)[0], atol=1e-4)
        assert episode.step(replace(good, candidates=[])).stop_reason == "no_candidates"
        assert episode.replays == 0


def test_a_bundle_without_an_encoder_says_why_it_refuses_pictures(tmp_path):
    with serving(make_bundle(tmp_path, members=1)) as server, Client(server.address) as client:
        assert client.describe().encoder is None
        with pytest.raises(InvalidInput, match=r"no picture encoder.*confident nonsense"):
            scores(client, with_panorama(saved(PHOTO)))


def test_a_member_that_reads_the_panorama_gets_all_36_views_and_failover_replays_features(
    encoder, photos, views, tmp_path
):
    bundle = make_picture_bundle(tmp_path / "bundle", encoder.spec, ["envdrop", "prevalent"])
    pictured, plain = (
        with_panorama(photos / "turned.png", math.pi / 6),
        with_features(views.panorama("flat", "hall")),
    )
    with (
        serving(bundle) as first,
        serving(bundle) as second,
        Client([first.address, second.address]) as client,
    ):
        expected = scores(client, plain, plain, plain)
        with client.episode("Pass the sofa and stop.") as episode:
            found = [episode.step(pictured).scores for _ in range(2)]
            survivor, used = sorted((first, second), key=lambda server: server.metrics()[ENCODED])
            assert used.metrics()[ENCODED] == 2 * 36
            used.stop()
            found.append(episode.step(pictured).scores)
            assert episode.replays == 1
        assert survivor.metrics()[ENCODED] == 36
    np.testing.assert_allclose(found, expected, atol=1e-4)


def unlike_candidates(photo, count):
    """Their files differ after their ends, since equal ones would be decoded only once."""
    return [Candidate(str(n), 0, 0, picture=photo + bytes(n)) for n in range(count)]


def test_episodes_that_send_features_go_on_while_pictures_wait(client, picture_server, views):
    photo = saved(PHOTO.resize((4096, 2048)), "JPEG")
    heavy = replace(with_panorama(None), candidates=unlike_candidates(photo, 12))
    plain, answered = with_features(views.panorama("flat", "hall")), 0
    with ThreadPoolExecutor(1) as pool, client.episode("Go.") as slow, client.episode("Go.") as quick:
        pending = pool.submit(slow.step, heavy, 300)
        while not pending.done() and answered < 5:
            waiting = picture_server.metrics()['vlnse_queue_depth{kind="decode"}']
            quick.step(plain)
            answered += bool(waiting and picture_server.metrics()['vlnse_queue_depth{kind="decode"}'])
        assert len(pending.result().scores) == 13
    assert answered >= 2


def test_a_step_with_many_pictures_takes_turns_with_other_robots(client, picture_server):
    photo = saved(PHOTO.resize((3000, 1500)), "JPEG")
    heavy = replace(with_panorama(None), candidates=unlike_candidates(photo, 64))
    with ThreadPoolExecutor(1) as pool, client.episode("Go.") as slow, client.episode("Go.") as quick:
        pending = pool.submit(slow.step, heavy, 300)
        wait_until(lambda: picture_server.metrics()['vlnse_queue_depth{kind="decode"}'] > 40)
        quick.step(replace(heavy, candidates=heavy.candidates[:1]))
        assert picture_server.metrics()['vlnse_queue_depth{kind="decode"}'] > 20
        assert len(pending.result().scores) == 65


def test_the_message_limit_follows_the_bundle_through_reloads(picture_bundle, tmp_path):
    link = point(tmp_path / "live", make_bundle(tmp_path, members=1))
    seen = with_panorama(saved(PHOTO, "JPEG").ljust(5_000_000, b"\0"))
    with serving(link) as server, Client(server.address) as client, client.episode("Go.") as earlier:
        point(link, picture_bundle)
        assert reload(server)["result"] == "loaded"
        assert client.describe().limits.max_message_bytes == 32 * 2**20
        with client.episode("Go.") as later:
            assert len(later.step(seen).scores) == 6
            with pytest.raises(InvalidInput, match=r"scale them down\. \(episode \w+\)$"):
                later.step(with_panorama(bytes(33 * 2**20)))
        with pytest.raises(InvalidInput, match="no picture encoder"):
            earlier.step(seen)


@pytest.mark.parametrize("arch", ["duet", "hamt"])
def test_members_with_a_map_or_a_history_take_pictures_and_fail_over(encoder, photos, views, tmp_path, arch):
    bundle = make_picture_bundle(tmp_path / "bundle", encoder.spec, [arch])
    places = {"hall": (0, 0, 0), "küche": (3, 1, 0), "door": (-1, 2, 0), "yard": (5, 5, 0)}
    stops = [("hall", "hall.png", ["küche", "door"]), ("küche", "küche.JPG", ["hall", "yard"])]
    pictured, plain = [], []
    for here, file, around in (*stops, stops[0]):
        waypoints = {name: places[name] for name in around}
        seen = observation_from_pose(places[here], (0, 0, 0, 1), waypoints, photos / file, math.pi / 2, here)
        pictured.append(seen)
        plain.append(replace(seen, panorama_picture=None, panorama=views.panorama("flat", here)))
    with serving(bundle) as first, Client(first.address) as client:
        expected = [each.scores for each in play(client, Script("Go.", plain))]
        with client.episode("Go.") as episode:
            found = [episode.step(seen).scores for seen in pictured[:2]]
            first.stop()
            with serving(bundle, "--port", port_of(first.address)):
                found.append(episode.step(pictured[2]).scores)
    np.testing.assert_allclose(np.hstack(found), np.hstack(expected), atol=1e-4)
