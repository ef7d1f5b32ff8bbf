"""Recordings in the report, in calibration and in export."""

import json
import stat
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.browser import chromium
from tests.commands import run, run_json
from tests.members import make_member
from tests.recordings.support import changes, recording
from tests.serving.episodes import make_script, play
from vlnse.base.errors import InputError
from vlnse.bundle.manifest import read_manifest
from vlnse.cli.commands import calibrate, report
from vlnse.evaluation.recorded import read_outcomes
from vlnse.members.ensemble_file import read_ensemble_file
from vlnse.recordings.episodes import Recordings
from vlnse_client import Client, InvalidInput
from vlnse_export.bundling import Options, export_ensemble, export_members
from vlnse_export.trial import RecordedTrial

MARKUP = """</script><img src=x onerror="document.title='ran'">"""
EXAMPLE = Path(__file__).parents[2] / "examples" / "judged_walks.py"


def record_walks(folder, world, members, every):
    """An ensemble file of these members, and its bundle's recordings of a part of the episodes."""
    ensemble = folder / "best.json"
    ensemble.write_text(json.dumps({"members": members}))
    export_ensemble(ensemble, bundle := folder / "best.bundle", Options())
    entries = json.loads((world.data / "R2R_val_unseen.json").read_text())
    (folder / "few.json").write_text(json.dumps(entries[::every]))
    with recording(bundle, folder / "kept") as server, (folder / "outcomes.csv").open("w") as out:
        arguments = [server.address, world.data, world.features, folder / "few.json"]
        subprocess.run([sys.executable, EXAMPLE, *arguments], stdout=out, check=True)
    return SimpleNamespace(folder=folder, kept=folder / "kept", ensemble=ensemble)


def test_calibrating_on_recordings_equals_calibrating_on_their_split(demo, world, tmp_path):
    # The demo's ensemble hardly ever fails, and a fit needs failures.
    early = Path(demo["folder"]) / "run" / "snapshots" / "period-03.safetensors"
    fleet = record_walks(tmp_path, world, [str(early)], every=1)
    outcomes = fleet.folder / "outcomes.csv"
    quality = run_json(
        "vlnse", "calibrate", "--ensemble", fleet.ensemble, "--recordings", fleet.kept, "--outcomes", outcomes
    )
    assert quality["episodes"] == len(read_outcomes(outcomes))
    recorded = read_ensemble_file(fleet.ensemble).calibration.weights
    calibrate.command(fleet.ensemble, world.data, world.features, [str(fleet.folder / "few.json")])
    walked = read_ensemble_file(fleet.ensemble).calibration.weights
    assert recorded.stopping == pytest.approx(walked.stopping, abs=1e-3)
    assert recorded.walking == pytest.approx(walked.walking, abs=1e-3)

    first = min(Path(demo["folder"]).glob("run/snapshots/*"))
    (fleet.folder / "other.json").write_text(json.dumps({"members": [str(first)]}))
    with pytest.raises(InputError, match="would have decided otherwise"):
        calibrate.command(fleet.folder / "other.json", recordings=[fleet.kept], outcomes=outcomes)


def test_outcomes_as_a_spreadsheet_saves_them(tmp_path):
    path = tmp_path / "outcomes.csv"
    path.write_bytes(b'\xef\xbb\xbfNote,ID, Success\r\nx,"a,1",TRUE\r\n,b, 0 \r\n,c,\r\n,,\r\n\r\n')
    assert read_outcomes(path) == {"a,1": True, "b": False}
    path.write_text("id;success\na,1;1.0\n")
    assert read_outcomes(path) == {"a,1": True}
    for text, message in [
        ("episode,result\n", "first line"),
        ("id,success\na,2", "line 2"),
        ("id,success\na,1\na,0", "both"),
    ]:
        path.write_text(text)
        with pytest.raises(InputError, match=message):
            read_outcomes(path)


def test_export_measures_int8_on_recordings(demo, world, tmp_path):
    source = Path(demo["folder"])
    listed = json.loads((source / "best.json").read_text())["members"]
    fleet = record_walks(tmp_path, world, [each | {"path": str(source / each["path"])} for each in listed], 5)
    out, flags = tmp_path / "small.bundle", ["--precision", "int8", "--min-agreement", 0.9]
    run("vlnse-export", "--ensemble", fleet.ensemble, "--out", out, *flags, "--recordings", fleet.kept)
    agreement, found = read_manifest(out).provenance["agreement"], changes(out, fleet.kept)
    assert (agreement["episodes"], agreement["decisions"]) == ("recorded", found.steps)
    assert agreement["same"] == found.steps - found.changed_steps
    with pytest.raises(InputError, match="None of the recorded episodes"):
        options = Options(trial=RecordedTrial(Recordings([fleet.kept])))
        export_members([make_member(width=8)], "sum", tmp_path / "unfit", {}, options)


def test_the_page_shows_recordings_as_text(bundle, tmp_path):
    script, odd, page = make_script(0), f"../../{MARKUP}&step=9", tmp_path / "page.html"
    script.observations[1].candidates[0] = replace(script.observations[1].candidates[0], id=MARKUP)
    with recording(bundle, tmp_path / "kept") as server, Client(server.address) as client:
        got = play(
            client, script._replace(text=MARKUP), episode_id=odd, allow_unfamiliar=True, attention=True
        )
        play(client, script, episode_id="plain")
        with client.episode(script.text, episode_id="stuck") as episode, pytest.raises(InvalidInput):
            episode.step(replace(script.observations[0], heading=90))
    run(
        "vlnse", "report", "--recordings", tmp_path / "kept", "--out", page, "--episodes", 2, "--episode", odd
    )
    written = [each for each in tmp_path.rglob("*") if each.is_file()]
    assert sorted(each.suffix for each in written) == [".html", ".json", ".vlnrec"]
    assert {stat.S_IMODE(each.stat().st_mode) for each in written} == {0o600}
    with pytest.raises(InputError, match="no episode gone"):
        report.command(recordings=[tmp_path / "kept"], out=page, episode=["gone"])

    with chromium() as browser:
        browser.open(page)
        assert browser.all("#episode option", "each.value") == [odd, "stuck", "plain"]
        browser["#forward"].click()
        browser.driver.refresh()
        assert browser.all("#instruction") == [MARKUP] and browser.all("#name") == [odd]
        votes = browser.all("#votes td:nth-child(2)", "Number(each.textContent)")
        assert votes == pytest.approx(got[1].scores.tolist(), abs=0.0056)
        assert browser.all("#votes th small") == got[1].options
        assert browser["#sketch"].is_displayed() and browser.all("img, #map .true, #map .radius") == []
        browser.choose("#show", "refused")
        assert "is it in degrees" in browser["#endings"].text and not browser["#map"].is_displayed()
        assert browser.errors() == []
