"""The page in a real browser, opened as a file."""

from string import ascii_uppercase

import pytest
from selenium.webdriver import Keys
from selenium.webdriver.support.wait import WebDriverWait

from tests.browser import chromium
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


@pytest.fixture(scope="module")
def opened():
    with chromium() as browser:
        yield browser


@pytest.fixture
def browser(opened):
    yield opened
    assert opened.errors() == []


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
    link.click()
    WebDriverWait(browser, 10).until(lambda _: browser.all("#episode option", "each.value") == inside)


@pytest.mark.parametrize("size", [(360, 640), (900, 500)])
def test_eight_members_fit_a_narrow_window(seeded_report, browser, size):
    made = seeded_report("prevalent", 8)
    browser.open(made.page, f"#episode={made.report.viewer.episodes[0].id}", size)
    for box in browser.all("#instruction, #stepper, #map", "each.getBoundingClientRect().toJSON()"):
        assert box["top"] >= -1 and box["bottom"] <= size[1] and box["right"] <= size[0]
    assert browser.all("html", "each.scrollWidth <= each.clientWidth") == [True]
    assert len(browser.all("#votes .taken td")) == 9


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


def test_next_keeps_the_keyboards_focus(made, browser, report):
    episode = report.viewer.episodes[0]
    browser.open(made.page)
    browser["#forward"].send_keys(Keys.ENTER * (len(episode.steps) + 1))
    assert showing(browser, episode, len(episode.steps))
    assert browser.driver.switch_to.active_element == browser["#forward"]
