"""The page's figures, as images that need no other file."""

import base64
import io

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from vlnse.report.line import Line
from vlnse.search.results import Table

_BLUE, _GREY = "#1f5fbf", "#5b6472"


def line_chart(line: Line, ensemble_success: float) -> str:
    first, second = (place + 1 for place in line.members)
    axes = _axes(f"share of member {second}; the rest is member {first}", "SR %")
    shares, successes = zip(*((point.share, point.metrics["sr"]) for point in line.points), strict=True)
    axes.plot(shares, successes, "o-", color=_GREY, label="averaged weights")
    axes.axhline(ensemble_success, color=_BLUE, linestyle="--", label="ensemble")
    return _image(axes)


def search_chart(table: Table) -> str:
    metric = table.settings.metric
    axes = _axes("ensembles tried", f"{metric.upper()} % on the selection side")
    values = np.array([each.metrics[metric] for each in table.ensembles])
    sizes, order = np.array([len(each.members) for each in table.ensembles]), np.arange(1, len(values) + 1)
    for size in np.unique(sizes):
        own = sizes == size
        many = len(values) > 1000
        axes.plot(
            order[own], values[own], ".", markersize=2 if many else 6, label=f"size {size}", rasterized=many
        )
    axes.step(
        order, np.maximum.accumulate(values), where="post", color="black", linewidth=1, label="best so far"
    )
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return _image(axes)


def _axes(across: str, up: str) -> Axes:
    axes = Figure(figsize=(8, 3.2), layout="constrained").subplots()
    axes.set(xlabel=across, ylabel=up)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", color="#e3e6ea")
    return axes


def _image(axes: Axes) -> str:
    axes.legend(frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))
    assert isinstance(axes.figure, Figure)
    axes.figure.savefig(drawing := io.BytesIO(), format="svg", dpi=200, metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(drawing.getvalue()).decode()}"
