from pathlib import Path
from typing import Annotated

from typer import Option

from vlnse.base.errors import InputError
from vlnse.base.terminal import note, print_json
from vlnse.cli.options import (
    AsJson,
    Device,
    DropLogits,
    FeaturesName,
    Language,
    Objects,
    OptionalData,
    OptionalFeatures,
    OptionalSplit,
    Recorded,
)


def command(
    ensemble: Annotated[Path | None, Option(help="An ensemble file, such as a search's best.json.")] = None,
    data: OptionalData = None,
    features_file: OptionalFeatures = None,
    split_name: OptionalSplit = None,
    recordings: Recorded = None,
    out: Annotated[
        Path | None, Option(help="The page. Default: a/best.json gives a/best.report.html.")
    ] = None,
    episodes: Annotated[int, Option(min=0, help="How many episodes to sample for the viewer.")] = 300,
    episode: Annotated[list[str] | None, Option(help="An episode's id, to show as well; repeatable.")] = None,
    line_points: Annotated[
        int, Option(min=0, max=99, help="Points to evaluate between two members' weights; 0 for none.")
    ] = 5,
    between: Annotated[
        tuple[int, int] | None,
        Option(help="Those two members, counting from 1. Default: the best two of a run."),
    ] = None,
    device: Device = "auto",
    drop_logits: DropLogits = False,
    objects: Objects = None,
    features_name: FeaturesName = None,
    language: Language = None,
    as_json: AsJson = False,
) -> None:
    """Show why an ensemble is better than its members, or what a server recorded, as a page and as JSON."""
    from vlnse.report.page import check_report_output, numbers_path, write_report
    from vlnse.report.record import Report
    from vlnse.report.recorded import RecordedReport, report_recordings

    def checked(page: Path) -> Path:
        if page.suffix.lower() not in (".html", ".htm"):
            raise InputError(
                f"--out names the page, so it must end in .html, and {page} does not. "
                "The JSON goes beside it."
            )
        check_report_output(page)
        return page

    report: Report | RecordedReport
    if recordings and not (ensemble or data or features_file or split_name):
        from vlnse.recordings.episodes import Recordings

        out = checked(out or Path("recordings.report.html"))
        report = report_recordings(Recordings(recordings), episodes, episode or ())
    elif ensemble and data and features_file and split_name and not recordings:
        from vlnse.base.devices import choose_device
        from vlnse.report.study import Options, study
        from vlnse.report.subject import load_subject
        from vlnse.world.features import features_for
        from vlnse.world.splits import load_split

        out = checked(out or ensemble.with_name(f"{ensemble.stem}.report.html"))
        split = load_split(data, split_name, language, objects=objects)
        subject = load_subject(ensemble)
        features = features_for(
            subject.features,
            features_file,
            split,
            name=features_name,
            drop_logits=drop_logits,
            objects=objects,
        )
        options = Options(
            episodes=episodes, episode_ids=episode or (), line_points=line_points, between=between
        )
        report = study(subject, split, features, choose_device(device), options)
    else:
        raise InputError("Give either all of --ensemble, --data, --features and --split, or --recordings.")
    write_report(out, report)
    (note if as_json else print)(f"Wrote {out}, and its numbers to {numbers_path(out)}.")
    if as_json:
        print_json(report.model_dump())
