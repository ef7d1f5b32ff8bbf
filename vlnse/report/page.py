"""A report as one HTML page that loads nothing else."""

import base64
import hashlib
from importlib.resources import files
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from vlnse.base.files import atomic, check_output, first_bytes, holds_keys, write_json
from vlnse.report.charts import line_chart, search_chart
from vlnse.report.record import Report

_POLICY = b"default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src 'sha256-"


def numbers_path(page: Path) -> Path:
    """Always ends in report.json, so that best.html's numbers cannot replace best.json."""
    return page.with_suffix(".json" if page.stem.endswith("report") else ".report.json")


def check_report_output(page: Path) -> None:
    check_output(page, "a report's page", _is_page)
    check_output(numbers_path(page), "a report's numbers", holds_keys("version", "failure_overlap", "viewer"))


def _is_page(path: Path) -> bool:
    """Each starts alike, down to a policy that lets it load nothing else."""
    start = first_bytes(path, 400).lstrip()
    return start.startswith(b"<!doctype html>") and _POLICY in start


def render(report: Report) -> str:
    style, script = (
        (files(__package__) / "templates" / name).read_text(encoding="utf-8")
        for name in ("page.css", "viewer.js")
    )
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
    return templates.get_template("page.html").render(
        report=report,
        viewer=report.viewer.model_dump()
        | {"names": [each.name for each in report.members], "vote": report.vote},
        line_chart=report.line and line_chart(report.line, report.ensemble.metrics["sr"]),
        search_chart=report.search and search_chart(report.search),
        style=style,
        script=script,
        script_digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def write_report(page: Path, report: Report) -> None:
    write_json(numbers_path(page), report.model_dump(), indent=None)
    with atomic(page) as draft:
        draft.write_text(render(report), encoding="utf-8")
