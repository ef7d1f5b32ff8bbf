"""The `vlnse-client` command. It uses argparse, so that a robot installs nothing more for it."""

from __future__ import annotations

import argparse
import json
import math
import sys
from dataclasses import asdict, fields
from typing import Callable

from vlnse_client import Client, Description, InvalidInput, UsageError, VlnseError, __version__
from vlnse_client.load.run import Report, measure, sweep
from vlnse_client.load.traffic import LoadSettings
from vlnse_client.tuning import tune_for_messages

SECURITY = (
    "TLS and tokens come from VLNSE_TOKEN, VLNSE_TOKEN_FILE, VLNSE_TLS, VLNSE_CA_FILE, VLNSE_CERT_FILE "
    "and VLNSE_KEY_FILE."
)


def main() -> None:
    options = _parser().parse_args()
    try:
        options.run(options)
    except VlnseError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def _describe(options: argparse.Namespace) -> None:
    with Client(options.address, model=options.model) as client:
        try:
            described = client.describe()
        except InvalidInput:  # it has several, and none was named
            names = client.models()
            print(
                json.dumps({"models": names}) if options.json else "\n".join(["Give --model one of:", *names])
            )
            return
    served = asdict(described)
    if options.json:
        print(json.dumps(served))
        return
    del served["features_identity"], served["false_arrivals"]
    served["buildings"] = ", ".join(served["buildings"])
    served["members"] = ", ".join(f"{member['name']} ({member['arch']})" for member in served["members"])
    for key in ("parts", "outputs"):
        served[key] = ", ".join(f"{name} {json.dumps(spec)}" for name, spec in served[key].items()) or None
    served["each_step_needs"] = _needs(described) if described.members else None
    served.update(served.pop("limits"))
    for name, value in served.items():
        print(f"{name.replace('_', ' '):<23}{'-' if value in (None, '') else value}")


def _needs(described: Description) -> str:
    needs = [f"{described.feature_width}-wide features{' or pictures' if described.encoder else ''}"]
    needs += ["the panorama"] * described.needs_panorama + ["the viewpoint's id"] * described.needs_viewpoint
    needs += [f"the part {name!r}" for name in described.parts]
    return ", ".join(needs + ["the positions of the agent and its candidates"] * described.keeps_map)


def _load(options: argparse.Namespace) -> None:
    tune_for_messages()
    settings = LoadSettings(**{field.name: getattr(options, field.name) for field in fields(LoadSettings)})
    if options.sweep is None:
        if settings.concurrency is None and settings.rate is None:
            raise UsageError("Give --concurrency, --rate or --sweep.")
        report = measure(settings, options.processes)
    elif settings.concurrency is not None:
        raise UsageError("--sweep varies the rate, so it cannot go with --concurrency.")
    else:
        report = sweep(settings, options.processes, options.sweep, _note_trial)
    print(json.dumps(report) if options.json else _table(report))
    if options.sweep is not None and report["best_rate"] is None:
        sys.exit(f"error: No rate kept the p99 within {options.sweep:g} ms.")
    if report["errors"]:
        sys.exit(f"error: {sum(report['errors'].values())} episodes failed.")
    if report["step_ms"] is None:
        sys.exit("error: No step finished. Raise --duration or the load.")


def _note_trial(trial: Report) -> None:
    verdict = "within the limit" if trial["within_limit"] else "too much"
    print(f"{trial['rate']:.4g} episodes/s: {verdict}", file=sys.stderr)


def _table(report: Report) -> str:
    lines = [
        f"offered   {report['offered_per_s']:10.2f} episodes/s",
        f"achieved  {report['episodes_per_s']:10.2f} episodes/s, {report['steps_per_s']:.1f} steps/s",
        f"{'ms':<10}{'p50':>10}{'p95':>10}{'p99':>10}{'count':>10}",
    ]
    for call in ("start", "step", "refusal"):
        if row := report[f"{call}_ms"]:
            lines.append(f"{call:<10}{row['p50']:10.2f}{row['p95']:10.2f}{row['p99']:10.2f}{row['count']:10}")
    lines.append(f"errors    {sum(report['errors'].values()):10}")
    for cause, count in report["errors"].items():
        lines.append(f"  {count} {cause}: {report['error_messages'][cause]}")
    if report.get("best_rate"):
        lines.append(f"highest rate with p99 within {report['limit_ms']:g} ms: {report['best_rate']:.4g}/s")
    return "\n".join(lines)


def _number(kind: Callable[[str], float], zero: bool = False) -> Callable[[str], float]:
    def number(text: str) -> float:
        value = kind(text)
        if not (0 < value < math.inf or (zero and value == 0)):
            raise argparse.ArgumentTypeError(f"must be {'0 or more' if zero else 'more than 0'}")
        return value

    return number


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="vlnse-client", description="Talk to vlnse-server.", epilog=SECURITY
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, run, summary in (
        ("describe", _describe, "Show what a server serves, and its limits."),
        ("load", _load, "Send synthetic episodes, and report rates, latencies and errors."),
    ):
        command = commands.add_parser(name, help=summary, description=summary, epilog=SECURITY)
        command.add_argument("address", metavar="ADDR", help="HOST:PORT, or several with commas")
        command.add_argument("--model", metavar="NAME", help="one of the server's bundles (VLNSE_MODEL)")
        command.add_argument("--json", action="store_true", help="print one JSON object")
        command.set_defaults(run=run)

    load = commands.choices["load"]
    mode = load.add_mutually_exclusive_group()
    mode.add_argument("--concurrency", type=_number(int), metavar="N", help="keep N episodes running")
    mode.add_argument("--rate", type=_number(float), metavar="R", help="start R a second, at Poisson times")
    load.add_argument(
        "--sweep",
        type=_number(float),
        metavar="MS",
        help="find the highest rate with no errors and the p99 of starts and steps within MS; "
        "--rate is the first to try",
    )
    load.add_argument("--wait", action="store_true", help="wait in line on a full server")
    load.add_argument("--processes", type=_number(int), default=1, metavar="N", help="to share the load")
    for name, kind, meaning in (
        ("duration", _number(float), "seconds measured"),
        ("warmup", _number(float, zero=True), "seconds of load before those"),
        ("think", _number(float, zero=True), "seconds between a decision and the next step"),
        ("steps", _number(int), "in an episode"),
        ("candidates", _number(int, zero=True), "in a step"),
        ("words", _number(int), "in an instruction"),
        ("timeout", _number(float), "each call's deadline, in seconds"),
        ("seed", _number(int, zero=True), "of arrivals and instructions"),
    ):
        load.add_argument(
            f"--{name}",
            type=kind,
            default=getattr(LoadSettings, name),
            metavar="N",
            help=f"{meaning} (%(default)s)",
        )
    return parser
