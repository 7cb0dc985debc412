"""Plots the benchmark's results. matplotlib is optional, so it is imported only to draw."""

from typing import TYPE_CHECKING

from pinwire.cli import text
from pinwire.cli.bench.results import PINWIRE, PIPE, TITLES, Results

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMATS = ("png", "svg", "pdf", "jpg", "jpeg")
_STYLES = {PINWIRE: ("#0072b2", "o"), PIPE: ("#d55e00", "s")}
_MAX_LABELS = 9


def draw(results: Results) -> "Figure":
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 4.4), dpi=130, layout="constrained")
    latency, bandwidth = figure.subplots(1, 2)
    rows = results.rows
    sizes = [row.nbytes for row in rows]
    for name, (colour, marker) in _STYLES.items():
        style = {"color": colour, "marker": marker, "label": TITLES[name]}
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
    latency.set(
        title="One-way time (lower is better), with the speed-up", ylabel="µs", yscale="log"
    )
    latency.yaxis.set_major_formatter("{x:,.10g}")
    latency.margins(x=0.1, y=0.1)
    bandwidth.set(title="Bandwidth (higher is better)", ylabel="GB/s", ylim=(0, None))
    for axes in latency, bandwidth:
        axes.set_xscale("log", base=2)
        ticks = [row.nbytes for row in labelled]
        axes.set_xticks(ticks, map(text.size, ticks), rotation=35, ha="right")
        axes.set_xlabel("Message size")
        axes.grid(alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
    latency.legend(frameon=False)
    return figure
