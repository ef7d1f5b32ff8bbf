"""The page of real servers' recordings, in a real browser."""

import math
from dataclasses import replace
from types import SimpleNamespace

import pytest

from tests.browser import PHONE
from tests.members import make_bundle
from tests.recordings.support import recorded_steps, recording
from tests.servers import wait_until
from tests.serving.episodes import make_script, play
from vlnse.cli.commands import report
from vlnse_client import Client, InvalidInput

SCRIPT = make_script(2, steps=4)
MIDDLE = "[each.cx.baseVal.value, each.cy.baseVal.value]"


def placed(seen):
    candidates = [replace(each, position=(n + 1, n % 2, 3 * n)) for n, each in enumerate(seen.candidates)]
    return replace(seen, position=(0, 0, 0), candidates=candidates)


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """Two replicas' episodes, of which the last outlives its server, and a file that is lost."""
    folder, got = tmp_path_factory.mktemp("replicas"), {}
    bundle, kept = make_bundle(folder), folder / "kept"
    with recording(bundle, kept / "a") as one, recording(bundle, kept / "b") as two:
        with Client(one.address) as client:
            got["sketch"] = play(client, SCRIPT, episode_id="sketch")
            with client.episode(SCRIPT.text, episode_id="placed") as episode:
                episode.step(placed(SCRIPT.observations[0]))
            with client.episode(SCRIPT.text, episode_id="refused") as episode:
                got["refused"] = [episode.step(SCRIPT.observations[0])]
                with pytest.raises(InvalidInput):
                    episode.step(replace(SCRIPT.observations[1], heading=90))
                got["refused"] += map(episode.step, SCRIPT.observations[1:])
        with (
            Client([one.address, two.address]) as client,
            client.episode(SCRIPT.text, episode_id="moved") as episode,
        ):
            got["moved"] = [episode.step(seen) for seen in SCRIPT.observations[:2]]
            wait_until(lambda: recorded_steps(kept) == 11)
            host = two if recorded_steps(kept / "b") else one
            host.process.kill()
            host.process.wait()
            got["moved"] += map(episode.step, SCRIPT.observations[2:])
        wait_until(lambda: recorded_steps(kept) == 13)
    (kept / "<b>lost.vlnrec").write_bytes(bytes(4096))
    report.command(recordings=[kept], out=folder / "page.html")
    return SimpleNamespace(page=folder / "page.html", got=got)


@pytest.mark.parametrize(
    ("kind", "name", "step", "words"),
    [("refused", "refused", 2, "is it in degrees"), ("failover", "moved", 3, "on another stream")],
)
def test_an_incident_is_told_at_its_step(recorded, browser, kind, name, step, words):
    browser.open(recorded.page)
    for _ in range(2):
        browser[f"#incidents a[href='#show={kind}']"].click()
        assert browser.driver.switch_to.active_element == browser["#viewer"]
    assert browser.all("#episode option", "each.value") == [name]
    assert browser["#summary"].text.startswith(f"{name} Outcome: ")
    assert [words in each for each in browser.all("#endings tr") if each.startswith(f"step {step}")] == [True]
    for number, decision in enumerate(recorded.got[name], 1):
        assert browser["#position"].text == f"Step {number} of 4"
        assert (words in browser["#decision"].text) == (number == step)
        votes = browser.all("#votes td:nth-child(2)", "Number(each.textContent)")
        assert votes == pytest.approx(decision.scores.tolist(), abs=0.0056)
        browser["#forward"].click()


def test_a_sketch_follows_the_headings_and_claims_no_scale(recorded, browser):
    browser.open(recorded.page, "#episode=sketch")
    assert browser["#sketch"].is_displayed() and browser.all("#scale, #map .departure, #map .true") == []
    assert not all(each.stop for each in recorded.got["sketch"][:-1])
    first = 1  # places are numbered as they are seen
    for seen, decision in zip(SCRIPT.observations, recorded.got["sketch"], strict=True):
        [(x, y)], places = browser.all("#map .here", MIDDLE), browser.all("#map .viewpoint", MIDDLE)
        for (right, down), each in zip(places[first:], seen.candidates, strict=False):
            turn = math.atan2(right - x, y - down) - seen.heading - each.heading
            assert math.remainder(turn, math.tau) == pytest.approx(0, abs=0.02)
        assert len(browser.all("#map .choice")) == len(seen.candidates)
        browser["#forward"].click()
        if not decision.stop and seen is not SCRIPT.observations[-1]:
            assert browser.all("#map .here", MIDDLE) == [places[first + decision.choice]]
        first += len(seen.candidates)

    browser.choose("#episode", "placed")
    assert browser["#scale"].is_displayed() and not browser["#sketch"].is_displayed()
    assert len(browser.all("#map .letter.elsewhere")) == len(SCRIPT.observations[0].candidates) - 1 > 0


def test_the_page_tells_of_damage_and_fits_a_phone(recorded, browser):
    browser.open(recorded.page, "#episode=refused", PHONE)
    browser["#damage summary"].click()
    assert "<b>lost.vlnrec is not a recording" in browser["#damage"].text
    browser.scroll_tables()
