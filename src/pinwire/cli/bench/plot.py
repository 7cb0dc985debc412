"""Plots the benchmark's results. matplotlib is optional, so it is imported only to draw."""

from typing import TYPE_CHECKING, Any

from pinwire.cli import text
from pinwire.cli.bench.results import PINWIRE, PIPE, TITLES, Results

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

FORMATS = ("png", "svg", "pdf", "jpg", "jpeg")
_STYLES = {PINWIRE: ("#0072b2", "o"), PIPE: ("#d55e00", "s")}
_MAX_LABELS = 9


def new_figure() -> tuple["Figure", "Axes", "Axes"]:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 4.4), dpi=130, layout="constrained")
    latency, bandwidth = figure.subplots(1, 2)
    return figure, latency, bandwidth


def draw(results: Results) -> "Figure":
    figure, latency, bandwidth = new_figure()
    rows = results.rows
    sizes = [row.nbytes for row in rows]
    for name, (colour, marker) in _STYLES.items():
        style: dict[str, Any] = {"color": colour, "marker": marker, "label": TITLES[name]}
        latency.plot(sizes, [row.microseconds(name) for row in rows], **style)
        bandwidth.plot(sizes, [row.gigabytes_per_second(name) for row in rows], **style)

    labelled = rows[:: -(-len(rows) // _MAX_LABELS)]
    for row in labelled:
        latency.annotate(
            f"{text.figure(row.speedup)}x",
            (row.nbytes, row.microseconds(PINWIRE)),
            xytext=(3, -13),
            textcoords="offset points",
            fontsize=9,
            color=_STYLES[PINWIRE][0],
        )
    latency.set_title("One-way time (lower is better), with the speed-up")
    label_axes(latency, bandwidth, sizes, "Message size")
    return figure


def label_axes(latency: "Axes", bandwidth: "Axes", sizes: list[int], caption: str) -> None:
    ticks = sizes[:: -(-len(sizes) // _MAX_LABELS)]
    latency.set(ylabel="µs", yscale="log")
    latency.yaxis.set_major_formatter("{x:,.10g}")
    latency.margins(x=0.1, y=0.1)
    bandwidth.set(title="Bandwidth (higher is better)", ylabel="GB/s", ylim=(0, None))
    for axes in latency, bandwidth:
        axes.set_xscale("log", base=2)
        axes.set_xticks(ticks, map(text.size, ticks), rotation=35, ha="right")
        axes.set_xlabel(caption)
        axes.grid(alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
    latency.legend(frameon=False)
