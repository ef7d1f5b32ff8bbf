"""Trains, searches and compares, through the same commands that users run."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from benchmarks.servers import serving
from study import jobs, presentation, results, rules
from study.design import SEEDS, Study
from vlnse.base.files import write_json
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
    preset: str = "small",
    assignments: Assignments = None,
    workers: Annotated[int, Option(min=1, help="Commands at once, each on one core.")] = usable_cores(),
) -> None:
    """Test the paper's claims. It writes results.json, table.md and gains.svg."""
    study = Study(data.absolute(), features_file.absolute(), out.absolute(), preset, assignments or [])
    features, split = open_features(features_file), load_split(data, "val_unseen")
    study.write_r4r_sample()
    jobs.run_all(study.jobs(), study.logs, workers)

    note("Walking each policy through the held-out half.")
    r2r, r4r = (
        results.Judge(each, features, out / "scores")
        for each in (split, load_split(data, str(study.r4r_split)))
    )
    rows = results.table(study, r2r, r4r)
    claims = results.claims(study, r2r) | {"held_out_half": served(study, halves(split)[1], features)}
    walked = {name: rules.Walked(study.run(name), split, features, out / "scores") for name in SEEDS}
    by_rule = rules.compare(list(walked.values()), split)
    claims["what_a_search_could_choose"] = {name: rules.spread(run, split) for name, run in walked.items()}
    listed = [row.model_dump() for row in rows]
    write_json(out / "results.json", {"claims": claims, "rules": by_rule, "rows": listed})
    table = f"{presentation.as_markdown(rows)}\n{presentation.rules_as_markdown(by_rule)}"
    (out / "table.md").write_text(table)
    presentation.draw(rows, out / "gains.svg")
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
