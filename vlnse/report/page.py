"""A report as one HTML page that loads nothing else."""

import base64
import hashlib
import json
from collections.abc import Sequence
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from vlnse.base.files import atomic, check_output, first_bytes, holds_keys
from vlnse.report.charts import line_chart, search_chart
from vlnse.report.episodes import Shown
from vlnse.report.record import Report
from vlnse.report.recorded import FILTERS, RecordedReport
from vlnse.world.metrics import SUCCESS_RADIUS

_POLICY = b"default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src 'sha256-"


def numbers_path(page: Path) -> Path:
    """Always ends in report.json, so that best.html's numbers cannot replace best.json."""
    return page.with_suffix(".json" if page.stem.endswith("report") else ".report.json")


def check_report_output(page: Path) -> None:
    check_output(page, "a report's page", _is_page)
    check_output(numbers_path(page), "a report's numbers", holds_keys("version", "viewer"))


def _is_page(path: Path) -> bool:
    """Each starts alike, down to a policy that lets it load nothing else."""
    start = first_bytes(path, 400).lstrip()
    return start.startswith(b"<!doctype html>") and _POLICY in start


def render(report: Report) -> str:
    viewer = report.viewer.model_dump() | {
        "names": [each.name for each in report.members],
        "vote": report.vote,
        "filters": _filters(report.viewer.episodes),
        "success_radius": None if "rgs" in report.ensemble.metrics else SUCCESS_RADIUS,
    }
    return _fill(
        "page.html",
        report=report,
        viewer=viewer,
        line_chart=report.line and line_chart(report.line, report.ensemble.metrics["sr"]),
        search_chart=report.search and search_chart(report.search),
    )


def render_recorded(report: RecordedReport) -> str:
    episodes = report.viewer.episodes
    viewer = report.viewer.model_dump() | {
        "filters": {
            name: (label, [name in each.filters for each in episodes]) for name, label in FILTERS.items()
        }
    }
    return _fill("recordings.html", report=report, viewer=viewer)


def _filters(episodes: Sequence[Shown]) -> dict[str, tuple[str, list[bool]]]:
    """By its name in the page's address: a filter's label, and whether each episode passes it."""
    ensemble = np.array([each.ensemble.success for each in episodes], bool)
    some, every = (
        np.array([count(walk.success for walk in each.members) for each in episodes], bool)
        for count in (any, all)
    )
    filters = {
        "differ": ("members' outcomes differ", some & ~every),
        "fails": ("ensemble fails", ~ensemble),
        "saved": ("ensemble succeeds, a member fails", ensemble & ~every),
        "lost": ("ensemble fails, a member succeeds", ~ensemble & some),
        "all-fail": ("all fail", ~ensemble & ~some),
    }
    return {name: (label, passes.tolist()) for name, (label, passes) in filters.items()}


def _fill(template: str, **values: Any) -> str:
    """`values` has at least the `viewer`'s data."""
    style, *scripts = (
        (files(__package__) / "templates" / name).read_text(encoding="utf-8")
        for name in ("page.css", "elements.js", "map.js", "step.js", "viewer.js")
    )
    script = "\n".join(scripts)
    templates = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters["count"] = "{:,.0f}".format
    templates.filters["fixed"] = "{:.2f}".format
    templates.filters["percent"] = lambda part, whole: f"{100 * part / whole:.1f}%" if whole else "n/a"
    templates.filters["worst_first"] = partial(sorted, key=lambda each: each.ensemble / each.episodes)
    return templates.get_template(template).render(
        values,
        style=style,
        script=script,
        script_digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def write_report(page: Path, report: Report | RecordedReport) -> None:
    """That of recordings is as private as they are."""
    text, mode = (render(report), 0o666) if isinstance(report, Report) else (render_recorded(report), 0o600)
    numbers = json.dumps(report.model_dump(), ensure_ascii=False) + "\n"
    for path, content in ((numbers_path(page), numbers), (page, text)):
        with atomic(path) as draft:
            draft.touch(mode)
            draft.write_text(content, encoding="utf-8")
