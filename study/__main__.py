"""Trains, searches and compares, through the same commands that users run."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from benchmarks.servers import serving
from study import jobs, results
from study.design import FRESH_SEEDS, SEEDS, Study
from vlnse.base.errors import InputError
from vlnse.base.files import read_json, write_json
from vlnse.base.machine import usable_cores
from vlnse.base.terminal import new_app, note, run
from vlnse.cli.options import Assignments, Data, Features
from vlnse.evaluation.remote import RemoteEnsemble
from vlnse.world.features import ViewFeatures, open_features
from vlnse.world.splits import Split, halves, load_split


def main(
    data: Data,
    features_file: Features,
    out: Annotated[Path, Option(help="The study's folder. The same command resumes it.")],
    seeds: Annotated[
        list[int] | None, Option("--seed", help="Of the runs; repeatable. Default: 51, 52 and 53.")
    ] = None,
    plan: Annotated[bool, Option("--plan", help="Also plan with each run's average and a speaker.")] = False,
    recipes: Annotated[
        bool, Option("--recipes", help="Also try a decaying rate, back-translation, distillation and R4R.")
    ] = False,
    preset: str = "small",
    assignments: Assignments = None,
    workers: Annotated[int, Option(min=1, help="Commands at once, each on one core.")] = usable_cores(),
) -> None:
    """Compare the ways to get a policy from snapshots. It writes results.json and table.md."""
    paths = data.absolute(), features_file.absolute(), out.absolute()
    study = Study(*paths, preset, assignments or [], sorted(set(seeds or FRESH_SEEDS)))
    if recipes and not {0, 1, 2}.isdisjoint(study.seeds):
        raise InputError("--recipes has runs of its own with seeds 0 to 2. Give --seed others.")
    features, split = open_features(features_file), load_split(data, "val_unseen")
    wanted = study.choice_jobs()
    if plan or recipes:
        wanted.append(study.speaker_job())
    if plan:
        wanted += study.plan_jobs()
    if recipes:
        study.write_r4r_sample()
        wanted += study.recipe_jobs()
    jobs.run_all(wanted, study.logs, workers)

    note("Walking each policy through the held-out half.")
    r2r = results.Judge(split, features, out / "scores")
    rows, claims = results.choice_table(study, r2r), {}
    if recipes:
        r4r = results.Judge(load_split(data, str(study.r4r_split)), features, out / "scores")
        rows += results.recipe_table(study, r2r, r4r)
        claims = results.claims(study, r2r) | {"held_out_half": served(study, halves(split)[1], features)}
    claims["cpu_minutes"] = {
        file.stem: read_json(file)["cpu_seconds"] / 60 for file in study.logs.glob("*.json")
    }
    plans = results.plan_table(study, r2r) if plan else []
    tables = {"rows": [row.model_dump() for row in rows], "plans": [row.model_dump() for row in plans]}
    write_json(out / "results.json", {"claims": claims, **tables})
    table = results.as_markdown(rows) + (f"\n{results.plans_as_markdown(plans)}" if plan else "")
    (out / "table.md").write_text(table)
    print(table, json.dumps(claims, indent=2), sep="\n")


def served(study: Study, half: Split, features: ViewFeatures) -> dict[str, Any]:
    """The first ensemble's metrics by the search, and by its bundle behind a server."""
    search = json.loads(jobs.record_of(f"search-{SEEDS[0]}", study.logs)["output"])
    with serving(study.ensemble(SEEDS[0]).with_suffix(".bundle")) as server:
        walked = RemoteEnsemble(server.address).evaluate(half, features, 32, False, lambda count: None)
    return {"search": search["holdout"]["ensemble"], "server": walked.metrics()}


if __name__ == "__main__":
    app = new_app()
    app.command()(main)
    run(app)
