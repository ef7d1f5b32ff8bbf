"""The page in a real browser, opened as a file."""

import random
from itertools import combinations
from string import ascii_uppercase

import pytest
from selenium.webdriver import Keys
from selenium.webdriver.support.wait import WebDriverWait

from tests.browser import PHONE
from vlnse.report.episodes import Step, Viewer, Walk
from vlnse.report.page import write_report
from vlnse.report.record import Report
from vlnse.search.comparison import Interval

EVERY_STEP = """
const byId = (id) => document.getElementById(id);
const all = (selector) => [...document.querySelectorAll(selector)];
const texts = (selector) => all(selector).map((each) => each.textContent);
return [...byId("episode").options].map((_, index) => {
  byId("episode").selectedIndex = index;
  byId("episode").dispatchEvent(new Event("change"));
  const steps = [];
  do {
    const chosen = all("#map .chosen")[0]?.getBoundingClientRect();
    steps.push({
      votes: texts("#votes td:nth-child(2)").map(Number), taken: texts("#votes .taken th span")[0],
      options: texts("#votes th small"), attention: texts("#attention small").map(parseFloat),
      onTop: chosen && document.elementFromPoint(chosen.x + 10, chosen.y + 10).parentNode.textContent,
      ...Object.fromEntries(["true", "walked", "move", "back", "far", "alone"]
        .map((kind) => [kind, all(`#map .${kind}`).length])),
    });
  } while (byId("forward").ariaDisabled === "false" && (byId("forward").click(), true));
  return steps;
});
"""


@pytest.fixture
def report(made):
    return Report.model_validate(made.numbers)


def check_every_step(browser, page, viewer):
    browser.open(page, "#member=1", size=(1200, 1400))
    seen = browser.driver.execute_script(EVERY_STEP)
    for steps, episode in zip(seen, viewer.episodes, strict=True):
        building, walk = viewer.maps[episode.scan], episode.ensemble.viewpoints
        for shown, step in zip(steps, episode.steps, strict=True):
            labels = [*ascii_uppercase[: len(step.options)], "STOP"]
            if step.stop_reason != "move_limit":
                assert step.vote[labels.index(shown["taken"])] == max(step.vote)
            assert shown["onTop"] == (None if step.stop_reason else shown["taken"])
            assert shown["options"] == [building.viewpoints[each] for each in step.options]
            assert shown["votes"] == pytest.approx(step.vote, abs=0.0051)
            assert shown["attention"] == pytest.approx([100 * each for each in step.attention], abs=0.051)
            assert (shown["walked"], shown["back" if step.stop_reason else "move"]) == (
                step.at,
                len(step.path),
            )
            assert shown["far"] == len(set(step.options) - set(building.neighbours[walk[step.at]]))
            assert shown["true"] == len(episode.path) - 1
            assert shown["alone"] == len(episode.members[0].viewpoints) - 1
    return [step for steps in seen for step in steps]


def showing(browser, episode, step):
    """Whether the controls, the instruction and the votes all name this step."""
    return (
        browser.all("#episode, #step", "each.value") == [episode.id, str(step)]
        and browser.all("#instruction span") == episode.words
        and browser.all("#votes td:nth-child(2)", "Number(each.textContent)")
        == pytest.approx(episode.steps[step - 1].vote, abs=0.0051)
    )


def test_the_page_stands_alone_and_shows_the_numbers(made, browser, report):
    browser.open(made.page)
    addresses = browser.all("[src], [href]", "each.getAttribute('src') ?? each.getAttribute('href')")
    assert all(each.startswith(("data:", "#")) for each in addresses)
    assert browser.all("img", "each.naturalWidth > 0") == [True, True]
    metrics = browser.all("#metrics .total td", "Number(each.textContent)")
    assert metrics == pytest.approx(list(report.ensemble.metrics.values())[1:], abs=0.0051)
    assert browser.all("[title], svg title") == []  # nothing shows only under the mouse


def test_instructions_and_names_stay_text(made, browser):
    browser.open(made.page)
    assert browser.all("#instruction") == [made.markup]
    assert "<i>period" in browser["#endings"].text
    assert browser.all("i, img[src=x], #instruction b") == []


def test_the_viewer_draws_every_step(made, browser, report):
    check_every_step(browser, made.page, report.viewer)
    browser.choose("#show", "differ")
    differing = {each.id for each in report.viewer.episodes} & set(report.differences.episodes)
    assert set(browser.all("#episode option", "each.value")) == differing != set()


def test_a_duets_far_choices_and_walk_back(seeded_report, browser):
    made = seeded_report("duet", 2)
    steps = check_every_step(browser, made.page, made.report.viewer)
    assert any(step["far"] and step["move"] > 1 for step in steps)
    assert any(step["back"] for step in steps)


def test_search_by_word_and_by_id(made, browser, report):
    episodes = report.viewer.episodes
    word = episodes[-1].words[-1]
    browser.open(made.page)
    browser["#find"].send_keys(word.upper())
    found = browser.all("#episode option", "each.value")
    assert found == [each.id for each in episodes if word.lower() in " ".join(each.words).lower()]
    assert 0 < len(found) < len(episodes)
    browser["#find"].send_keys(Keys.CONTROL, "a", Keys.NULL, episodes[-1].id)
    assert showing(browser, episodes[-1], 1)
    browser["#find"].send_keys("9")
    assert "No episode in this page's sample" in browser["#message"].text


def test_filters_never_make_an_episode_seem_absent(made, browser, report):
    episode = next(each for each in report.viewer.episodes[1:] if each.ensemble.success)
    for address in ("#show=fails", "#building=another"):
        browser.open(made.page, address)
        browser["#find"].send_keys(episode.id)
        assert showing(browser, episode, 1) and "does not pass the filters" in browser["#message"].text
        browser["#find"].send_keys(" ", episode.words[0])
        assert browser["#message"].text.startswith("The filters hide 1 matching episode.")
        browser["#message a"].click()
        assert showing(browser, episode, 1) and not browser["#message"].is_displayed()


def test_back_returns_to_each_search_and_skips_its_letters(made, browser):
    browser.open(made.page)
    browser["#find"].send_keys("sofa", Keys.CONTROL, "a", Keys.NULL, "table", Keys.BACKSPACE * 5, "bed")
    browser["#find"].send_keys(Keys.ENTER, " stop", Keys.HOME, "the ")
    for move, texts in [("back", ["bed", "table", "sofa", ""]), ("forward", ["sofa", "table"])]:
        for text in texts:
            getattr(browser.driver, move)()
            browser.wait_for("#find", "each.value", [text])
    browser["#find"].send_keys("s")  # what Back led to is a search that has ended
    browser.driver.back()
    browser.wait_for("#find", "each.value", ["table"])


def test_links_back_and_reload(made, browser, report):
    first, second = report.viewer.episodes[3], report.viewer.episodes[9]
    browser.open(made.page, f"#episode={first.id}&step=2")
    assert showing(browser, first, 2)
    browser.choose("#episode", second.id)
    browser["#forward"].click()
    browser["#forward"].click()
    assert browser["#link"].get_attribute("href") == browser.driver.current_url
    browser["nav a"].click()
    browser.driver.refresh()
    assert showing(browser, second, 3)
    browser.driver.get("about:blank")
    for episode, step in [(second, 3), (first, 2)]:
        browser.driver.back()
        WebDriverWait(browser, 10).until(lambda _, wanted=(episode, step): showing(browser, *wanted))

    browser.open(made.page, "#episode=<b>gone&step=x&show=constructor&member=99")
    assert "Episode <b>gone is not in this page's sample" in browser["#message"].text
    assert not browser["#shown"].is_displayed()


def test_buildings_have_rates_and_lead_to_their_episodes(seeded_report, browser):
    made = seeded_report("prevalent", 8)
    browser.open(made.page)
    rates = browser.all("#buildings td:nth-child(3)", "parseFloat(each.textContent)")
    expected = sorted(100 * each.ensemble / each.episodes for each in made.report.buildings)
    assert rates == pytest.approx(expected, abs=0.051)
    assert "prevalent-7" in browser["#buildings tr"].text
    link = browser["#buildings tr:last-child a"]
    inside = [each.id for each in made.report.viewer.episodes if each.scan == link.text]
    for follow in (link.click, link.click, lambda: link.send_keys(Keys.ENTER)):
        browser.driver.execute_script("scrollTo(0, 0)")
        follow()
        assert browser.all("#episode option", "each.value") == inside
        assert browser.all("#viewer", "Math.round(each.getBoundingClientRect().top) < 200") == [True]
        browser.driver.switch_to.active_element.send_keys(Keys.TAB)
        assert browser.driver.switch_to.active_element == browser["#find"]
    browser.driver.back()
    browser.wait_for("#building", "each.value", [""])


@pytest.mark.parametrize("size", [(360, 640), (900, 500)])
def test_eight_members_fit_a_narrow_window(seeded_report, browser, size):
    made = seeded_report("prevalent", 8)
    browser.open(made.page, f"#episode={made.report.viewer.episodes[0].id}", size)
    for box in browser.all("#summary, #instruction, #stepper, #map", "each.getBoundingClientRect().toJSON()"):
        assert box["top"] >= -1 and box["bottom"] <= size[1] and box["right"] <= size[0]
    assert browser.all("html", "each.scrollWidth <= each.clientWidth") == [True]
    assert len(browser.all("#votes .taken td")) == 9


def test_tables_keep_their_row_names_on_a_phone(browser, report, tmp_path):
    members = [each.model_copy(update={"name": "a_long_name_" * 6}) for each in report.members]
    write_report(tmp_path / "page.html", report.model_copy(update={"members": members}))
    browser.open(tmp_path / "page.html", size=PHONE)
    assert browser.scroll_tables() >= 5


def test_a_single_member_that_is_not_held_out(seeded_report, browser):
    browser.open(seeded_report("prevalent", 1).page)
    assert "no gain to measure" in browser["#verdict"].text
    assert browser["#status"].text.startswith("Not held out")
    assert browser.all(".good") == [] and browser["#map"].is_displayed()


@pytest.mark.parametrize(
    ("gain", "held_out", "words", "colour"),
    [
        ((3, 1, 5), True, "ensemble beats", "good"),
        ((3, 1, 5), False, "not held out", ""),
        ((1, -1, 3), True, "may be chance", ""),
        ((0, 0, 0), True, "does not beat", ""),
        ((-3, -5, -1), True, "does worse", "bad"),
    ],
)
def test_only_a_held_out_gain_looks_like_good_news(browser, report, tmp_path, gain, held_out, words, colour):
    gains = report.comparison.gain | {"sr": Interval(**dict(zip(("gain", "low", "high"), gain, strict=True)))}
    comparison = report.comparison.model_copy(update={"gain": gains, "held_out": held_out})
    changes = {"comparison": comparison, "line": None, "search": None}
    write_report(tmp_path / "page.html", report.model_copy(update=changes))
    browser.open(tmp_path / "page.html")
    assert words in browser["#verdict"].text
    assert browser.all(".good, .bad", "each.classList[1]") == [colour] * bool(colour)


def test_the_map_marks_the_end_the_radius_and_another_floor(browser, report, tmp_path):
    episode = report.viewer.episodes[0]
    report.viewer.maps[episode.scan].positions[episode.path[-1]][2] += 3
    write_report(tmp_path / "page.html", report.model_copy(update={"line": None, "search": None}))
    browser.open(tmp_path / "page.html")
    labels = browser.all("#map .label")
    assert any("goal" in each and "m up" in each for each in labels) and any("end" in each for each in labels)
    [radius] = browser.all("#map .radius.elsewhere", "each.r.baseVal.value")
    [bar] = browser.all("#map .scale", "each.getBBox().width")
    assert radius / bar * float(browser["#scale"].text.split()[0]) == pytest.approx(3, abs=0.01)


def open_walks(browser, report, folder, positions, path, walks, size=(1200, 900)):
    """A page of made-up walks, in each of which a step is its options and its way. The last step is STOP."""
    template, names = report.viewer.episodes[0], [f"place {each}" for each in range(len(positions))]
    building = {"viewpoints": names, "positions": positions, "neighbours": [[]] * len(positions)}
    episodes = []
    for number, walk in enumerate(walks):
        walked, steps = [path[0]], []
        for place, (options, way) in enumerate(walk, 1):
            scores = [0.0] * (len(options) + 1)
            known = {"at": len(walked) - 1, "options": options, "path": way, "attention": []}
            reason = "chosen" if place == len(walk) else None
            steps.append(Step(vote=scores, member_scores=[scores], stop_reason=reason, **known))
            walked += way
        ensemble = Walk(viewpoints=walked, success=walked[-1] == path[-1], error=number, moves=len(walk) - 1)
        changes = {"id": f"<i>{number}", "path": path, "ensemble": ensemble, "steps": steps, "near_goal": []}
        episodes.append(template.model_copy(update=changes))
    viewer = Viewer(episodes=episodes, maps={template.scan: building})
    write_report(
        folder / "page.html", report.model_copy(update={"viewer": viewer, "line": None, "search": None})
    )
    browser.open(folder / "page.html", size=size)


def test_the_summary_names_the_step_that_parts_from_the_true_path(browser, report, tmp_path):
    cases = [
        ([[1], [2], []], "Succeeds", None, "keeps to the true path", ""),
        ([[3], [1], [2], []], "Succeeds", 1, "leaves the true path", ", which goes on to B"),
        ([[1], [0, 3], []], "Fails", 2, "leaves the true path", ", which goes on to C"),
        ([[1], []], "Fails", 2, "stops short on the true path", ", which goes on to C"),
        ([[1], [2], [3], []], "Fails", 3, "walks away from the goal", ""),
        ([[1], [2], [1]], "Fails", 3, "walks away from the goal", ""),  # a DUET's walk back
    ]
    walks = [[([0, 1, 2, 3], way) for way in case[0]] for case in cases]
    open_walks(browser, report, tmp_path, [[0, 0, 0], [4, 0, 0], [8, 0, 0], [0, 4, 0]], [0, 1, 2], walks)
    for number, (_, outcome, step, how, onward) in enumerate(cases):
        browser.choose("#episode", f"<i>{number}")
        when = f" at step {step}" if step else ""
        assert browser.all("#summary") == [
            f"<i>{number} {outcome}, {number}.0 m from the goal. It {how}{when}."
        ]
        assert browser["#decision"].text.count("Here it") == (step == 1)
        assert len(browser.all("#map .departure")) == bool(step)
        if step:
            browser["#departure a"].click()
            assert browser["#position"].text.startswith(f"Step {step} ")
            assert f"Here it {how}{onward}." in browser["#decision"].text
            ring, place = browser.all("#map .departure, #map .here", "each.cx.baseVal.value")
            assert ring == place and any(f"step {step}" in each for each in browser.all("#map .label"))


@pytest.mark.parametrize("size", [PHONE, (1200, 900)])
def test_letters_stay_apart_and_are_faint_on_other_floors(browser, report, tmp_path, size):
    chance = random.Random(0)
    spots = [[chance.gauss(0, 3), chance.gauss(0, 3)] for _ in range(20)]
    positions = [[*spot, height] for height in (0, 3, -3) for spot in spots] + [[40, 0, 0]]
    choices = [chance.sample(range(1, 60), count) for count in (2, 5, 10, 20, 40, 59)]
    walks = [[(options, options[:1]), ([], [])] for options in choices]
    open_walks(browser, report, tmp_path, positions, [0, 60], walks, size)
    for number, options in enumerate(choices):
        browser.choose("#episode", f"<i>{number}")
        frame, *boxes = browser.all(
            "#map, #map :is(.choice, .here, .label)", "each.getBoundingClientRect().toJSON()"
        )
        for low, high in [("left", "right"), ("top", "bottom")]:
            assert all(frame[low] <= box[low] and box[high] <= frame[high] for box in boxes)
        for one, other in combinations(boxes, 2):
            assert any(
                min(one[high], other[high]) <= max(one[low], other[low])
                for low, high in [("left", "right"), ("top", "bottom")]
            )
        faint = browser.all("#map .choice", "getComputedStyle(each.parentNode).opacity < 0.5")
        assert faint == [each >= 20 for each in options]
        assert browser.all("#votes .level") == [
            ["", "3.0 m up", "3.0 m down"][each // 20] for each in options
        ]
        # Each place has its letter on it, or the end of that letter's line.
        middle = "[each.cx.baseVal.value, each.cy.baseVal.value]"
        places, tips = browser.all("#map .viewpoint", middle), browser.all("#map .tip", middle)
        letters = browser.all("#map .choice", middle)
        assert tips == [places[each] for each, at in zip(options, letters, strict=True) if at != places[each]]


def test_next_keeps_the_keyboards_focus(made, browser, report):
    episode = report.viewer.episodes[0]
    browser.open(made.page)
    browser["#forward"].send_keys(Keys.ENTER * (len(episode.steps) + 1))
    assert showing(browser, episode, len(episode.steps))
    assert browser.driver.switch_to.active_element == browser["#forward"]
