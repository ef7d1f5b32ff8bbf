from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from vlnse.base.errors import InputError, some_of
from vlnse.base.terminal import new_app, print_json
from vlnse.cli.options import AsJson, Device

command = new_app("Prepare your own building: a graph from its map, and a bundle for its robot.")

SiteFolder = Annotated[Path, Argument(metavar="DIR", help="The site's folder, from `vlnse site map`.")]


@command.command("map")
def map_(
    map_file: Annotated[Path, Argument(metavar="MAP.yaml", help="A ROS occupancy map.")],
    out: Annotated[Path, Option(help="The site's folder, which other commands take as --data.")],
    robot_radius: Annotated[
        float | None,
        Option(help="Metres that edges keep from obstacles.  [default: the last run's, or 0.25]"),
    ] = None,
    keepout: Annotated[
        Path | None,
        Option(metavar="MASK.yaml", help="Nav2's keepout mask, or none.  [default: the last run's]"),
    ] = None,
    start: Annotated[
        tuple[float, float] | None,
        Option(metavar="X Y", help="A point where the robot drives, which chooses among separate areas."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Make a navigation graph and draw it. Run it again after editing the folder's places.yaml."""
    if robot_radius is not None and not 0 < robot_radius <= 5:
        raise InputError(f"--robot-radius is {robot_radius:g}. Give it in metres, such as 0.25.")
    from vlnse.site.drawing import map_and_draw
    from vlnse.site.mapping import drawing_file
    from vlnse.site.waypoints import COVER
    from vlnse.world.layout import places_file

    site, graph, earlier, covered = map_and_draw(map_file, out, robot_radius, keepout, start)
    count, edges, positions = len(site.included), len(site.edges), site.positions
    length = sum(abs(complex(*(positions[a] - positions[b]))) for a, b in site.edges) / max(edges, 1)
    before, now = ({each.id for each in group if each.included} for group in (earlier, site.waypoints))
    gaps = {"unreachable": covered.unreachable, "uncovered": covered.uncovered}
    if as_json:
        print_json(
            {"graph": str(graph), "waypoints": count, "edges": edges, "mean_edge": length}
            | {"coverage": 100 * covered.share, "new": sorted(now - before), "left_out": sorted(before - now)}
            | {kind: [area._asdict() for area in found] for kind, found in gaps.items()}
        )
        return
    print(f"{graph}: {count} waypoints, with {2 * edges / count:.1f} neighbours each, {length:.1f} m away.")
    reached = f"the floor that a robot of radius {site.floor.radius:g} m can reach"
    print(f"{covered.share:.1%} of {reached} is within {COVER:g} m of a waypoint.")
    for label, found in zip(("Cannot be reached", "No waypoint near"), gaps.values(), strict=True):
        for size, x, y in found[:5]:
            print(f"{label}: {size:g} square metres around [{x:g}, {y:g}].")
        if found[5:]:
            print(f"{label}: {len(found) - 5} smaller areas.")
    if covered.unreachable:
        print("If the robot drives in one of the areas that cannot be reached, give --start X Y there.")
    for label, ids in (("New since the last run", now - before), ("Now left out", before - now)):
        if earlier and ids:
            print(f"{label}: {some_of(ids, 10)}.")
    print(f"Look at {drawing_file(out)}. Name, move, add or remove waypoints in {places_file(out)}.")


@command.command()
def build(
    site: SiteFolder,
    words: Annotated[
        str | None,
        Option(help="The sentence model's name or folder.  [default: the last, or all-mpnet-base-v2]"),
    ] = None,
    sights: Annotated[
        str | None,
        Option(help="The SigLIP that finds things.  [default: the last, or siglip-base-patch16-224]"),
    ] = None,
    encoder: Annotated[
        str | None, Option(help="The members' picture encoder.  [default: the last, or dinov2-small]")
    ] = None,
    iterations: Annotated[
        int | None,
        Option(min=0, help="Of the members' training; 0 for no members.  [default: the last, or 400]"),
    ] = None,
    retrain: Annotated[
        bool, Option("--retrain", help="Teach the members the present names and waypoints.")
    ] = False,
    device: Device = "auto",
    as_json: AsJson = False,
) -> None:
    """Write DIR/best.bundle, from the site's names and any photos. Run it again to resume or update."""
    from vlnse.commissioning.build import Options, build_site

    bundle, manifest, names, photographed = build_site(
        site, Options(words, sights, encoder, iterations, retrain, device)
    )
    members = len(manifest.ensemble.members) if manifest.ensemble else 0
    if as_json:
        counts = {"names": names, "photographed": photographed, "members": members}
        return print_json({"bundle": str(bundle), "id": manifest.id, **counts})
    seen = f"photos of {photographed} waypoints, {members} members" if photographed else "no photos"
    print(f"Wrote {bundle}: {names} names, {seen}, {manifest.nbytes / 1e6:.0f} MB.")
    print(f"Next: `vlnse site try {site} SENTENCES.yaml`, or `vlnse-server --bundle {bundle}`.")


@command.command("try")
def try_(
    site: SiteFolder,
    sentences: Annotated[
        Path, Argument(metavar="SENTENCES.yaml", help="A line `text: goal` for each sentence.")
    ],
    set_thresholds: Annotated[
        bool,
        Option("--set-thresholds", help="Fit the thresholds to these sentences, and put them in the bundle."),
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Give sentences to the site's bundle from every start, and count right, asked and wrong runs."""
    from vlnse.commissioning.summary import as_text, as_values
    from vlnse.commissioning.trial import try_site

    runs, thresholds = try_site(site, sentences, set_thresholds)
    if as_json:
        return print_json(as_values(runs, thresholds))
    print(as_text(runs, thresholds))
    if set_thresholds:
        print("The bundle now has these thresholds. They fit these sentences, so judge them on others.")


@command.command()
def routes(
    site: SiteFolder,
    out: Annotated[Path | None, Option(help="Folder for the splits. Default: DIR.")] = None,
    max_moves: Annotated[
        int | None, Option(min=2, help="Leave out routes of more moves.  [default: keep all]")
    ] = None,
    seed: Annotated[int, Option(min=0, help="For start headings and wording.")] = 0,
    as_json: AsJson = False,
) -> None:
    """Write the splits train, val and test, with instructions generated from turns and named places."""
    from vlnse.site.routes import write_routes

    written = write_routes(site, out or site, max_moves, seed)
    if as_json:
        print_json({split: each._asdict() | {"file": str(each.file)} for split, each in written.items()})
        return
    for file, count, instructions, _ in written.values():
        print(f"{file}: {count:,} routes, {instructions:,} generated instructions.")
    print(f"For example: {written['train'].example}")
    print("The splits share the building, and hold out only routes: no two join the same start and goal.")
