import json
import subprocess
import sys

import pytest

from study.jobs import Job, record_of, run_all
from vlnse.base.errors import InputError
from vlnse.demo.houses import write_world


def test_jobs_wait_for_their_needs_and_only_changed_ones_run_again(tmp_path):
    def append(name, text, *needs, seconds=0):
        code = f"import time; time.sleep({seconds}); open({str(tmp_path / 'order')!r}, 'a').write({text!r})"
        return Job(name, ["python", "-c", code], needs)

    first = append("first", "a", seconds=0.3)
    run_all([append("second", "b", "first"), first], tmp_path, workers=2)
    run_all([append("second", "c", "first"), first], tmp_path, workers=2)
    assert (tmp_path / "order").read_text() == "abc"
    assert record_of("first", tmp_path)["cpu_seconds"] > 0
    with pytest.raises(InputError, match=r"(?s)third failed.*no luck"):
        run_all([Job("third", ["python", "-c", "exit('no luck')"])], tmp_path, workers=1)
    run_all([Job("fourth", ["python", "-c", "exit('no luck')"], finding="no luck")], tmp_path, workers=1)
    with pytest.raises(InputError, match="fifth failed"):
        run_all([Job("fifth", ["python", "-c", "exit('a bug')"], finding="no luck")], tmp_path, workers=1)


@pytest.mark.slow
def test_the_whole_study_runs_on_generated_houses(tmp_path):
    world = write_world(tmp_path, houses=6, unseen=2)
    inputs = "--data", world.data, "--features", world.features, "--out", tmp_path / "study"
    brief = "--preset", "tiny", "--set", "iterations=10", "--set", "periods=5", "--set", "batch=4"
    everything = "--seed=7", "--seed=8", "--plan", "--recipes"
    subprocess.run([sys.executable, "-m", "study", *inputs, *brief, *everything], check=True)
    results = json.loads((tmp_path / "study" / "results.json").read_text())
    rows = {(row["group"], row["policy"]): row for row in results["rows"]}
    assert {("duet", "the default search of all runs"), ("R4R", "ensemble")} <= rows.keys()
    assert ("prevalent, seeds 0 to 2", "distilled") in rows
    for arch in ("prevalent", "duet"):
        searches = [
            json.loads(record_of(f"search-{arch}-{seed}", tmp_path / "study" / "logs")["output"])
            for seed in (7, 8)
        ]
        gains = [search["holdout"]["gain"]["sr"]["gain"] for search in searches]
        assert rows[arch, "the default search"]["gains"] == pytest.approx(gains)
    assert len(results["plans"]) == 4
    for row in results["plans"]:
        singles = [sr - gain for sr, gain in zip(row["sr"], row["gains"], strict=True)]
        assert singles == pytest.approx(rows[row["group"], "last four, averaged"]["successes"])
    half = results["claims"]["held_out_half"]
    assert half["server"] == pytest.approx(half["search"])
    assert "| last four, averaged | 1 |" in (tmp_path / "study" / "table.md").read_text()
