"""The page in a real browser. A script beside it works the viewer's controls, and says what it then sees."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest

DRIVER = """<iframe src="page.html" width="1200"></iframe><pre></pre><script>
onload = () => {
  const page = frames[0].document, byId = (id) => page.getElementById(id);
  const all = (selector) => [...page.querySelectorAll(selector)];
  const texts = (selector) => all(selector).map((each) => each.textContent);
  const choose = (id, index) => {
    byId(id).selectedIndex = index;
    byId(id).dispatchEvent(new Event("change"));
  };
  const points = (kind) => page.querySelector(`#map .${kind}`).points.length;
  const seen = { episodes: [] };
  choose("alone", 1);
  for (let index = 0; index < byId("episode").length; index++) {
    choose("episode", index);
    const steps = [];
    do {
      steps.push({
        votes: texts("#votes td:last-child").map(Number), taken: texts("#votes .taken th"),
        walked: points("walked"),
        attention: all("#instruction span").map((each) => parseFloat(each.title)),
      });
    } while (!byId("forward").disabled && (byId("forward").click(), true));
    const text = byId("instruction").textContent;
    seen.episodes.push({ text, path: points("true"), alone: points("alone"), steps });
  }
  choose("filter", 1);
  seen.differing = texts("#episode option").map((each) => each.split(" ")[0]);
  seen.injected = all("i, img[src=x], #instruction b").length;
  seen.images = all("img").map((each) => each.naturalWidth);
  seen.outside = all("[src], [href]").map((each) => each.getAttribute("src") ?? each.getAttribute("href"))
    .filter((address) => !/^(data:|#)/.test(address));
  seen.metrics = texts("#metrics .total td").map(Number);
  seen.names = texts("#endings th").join();
  document.querySelector("pre").textContent = JSON.stringify(seen);
};
</script>"""


@pytest.fixture(scope="module")
def seen(made, tmp_path_factory):
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    folder = tmp_path_factory.mktemp("browser")
    shutil.copy(made.page, folder / "page.html")
    (folder / "driver.html").write_text(DRIVER)
    flags = ["headless", "disable-gpu", "disable-quic", "no-first-run", "disable-background-networking"]
    flags += ["disable-component-update", "disable-sync", f"user-data-dir={folder / 'profile'}"]
    flags += ["allow-file-access-from-files", "dump-dom", *(["no-sandbox"] if os.geteuid() == 0 else [])]
    command = [chromium, *(f"--{flag}" for flag in flags), (folder / "driver.html").as_uri()]
    dumped = subprocess.run(command, capture_output=True, text=True, timeout=180, check=True).stdout
    return json.loads(html.unescape(re.search("<pre>(.*)</pre>", dumped)[1]))


def test_the_page_stands_alone_and_shows_the_numbers(made, seen):
    assert seen["outside"] == []
    assert len(seen["images"]) == 2 and all(seen["images"])
    assert seen["metrics"] == pytest.approx(
        list(made.numbers["ensemble"]["metrics"].values())[1:], abs=0.0051
    )


def test_instructions_and_names_stay_text(made, seen):
    assert seen["episodes"][0]["text"] == made.markup
    assert "<i>period" in seen["names"]
    assert seen["injected"] == 0


def test_the_viewer_draws_every_step(made, seen):
    viewer = made.numbers["viewer"]
    for drawn, episode in zip(seen["episodes"], viewer["episodes"], strict=True):
        assert (drawn["path"], drawn["alone"]) == (
            len(episode["path"]),
            len(episode["members"][0]["viewpoints"]),
        )
        for number, (shown, step) in enumerate(zip(drawn["steps"], episode["steps"], strict=True), 1):
            labels = [*"ABCDEFGH"[: len(step["vote"]) - 1], "STOP"]
            assert step["vote"][labels.index(*shown["taken"])] == max(step["vote"])
            assert shown["votes"] == pytest.approx(step["vote"], abs=0.0051)
            assert shown["attention"] == pytest.approx([100 * each for each in step["attention"]], abs=0.051)
            assert shown["walked"] == number
    shown = {each["id"] for each in viewer["episodes"]}
    assert set(seen["differing"]) == shown & set(made.numbers["differences"]["episodes"]) != set()
