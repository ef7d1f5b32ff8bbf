"""Every speed figure in docs/performance.md comes from one of these. Run nothing else meanwhile."""

from pathlib import Path

from benchmarks import (
    commands,
    continuous,
    encoders,
    evaluation,
    fleet,
    gpu,
    host,
    map_growth,
    objects,
    overhead,
    pictures,
    planning,
    recording,
    search,
    serving,
    shapes,
    site,
    training,
    understanding,
    workers,
)
from vlnse.base.terminal import new_app, run

app = new_app(__doc__)
for module in (
    serving,
    shapes,
    map_growth,
    commands,
    objects,
    gpu,
    continuous,
    encoders,
    evaluation,
    host,
    overhead,
    pictures,
    planning,
    recording,
    site,
    training,
    understanding,
    workers,
):
    app.command(module.__name__.removeprefix("benchmarks."))(module.main)
app.add_typer(fleet.app, name="fleet")
app.add_typer(search.app, name="search")


@app.command("all")
def everything(plot: Path = Path("latency.svg")) -> None:
    """Serving, shapes, commands and overhead, which need no data."""
    serving.main(plot=plot)
    shapes.main()
    commands.main()
    overhead.main()


if __name__ == "__main__":
    run(app)
