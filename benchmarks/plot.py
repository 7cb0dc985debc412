"""Draws a run's `--json` file: python -m benchmarks.plot RUN.json FOLDER"""

import json
import sys
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

PEERS = "Open MPI", "Open MPI, no CMA", "MPICH", "UCXX", "pyzmq", "Pipe"


def echoes(rows):
    rows = [row for row in rows if row["row"].startswith("echo-")]
    figure = Figure((8, 4.2), layout="constrained")
    axes = figure.subplots()
    for name in ("pinwire", *PEERS):
        ratios = [
            row["medians"].get(name, float("nan")) / row["medians"]["pinwire"] for row in rows
        ]
        style = {"color": "black", "linewidth": 2.5} if name == "pinwire" else {"marker": "o"}
        axes.plot([row["title"] for row in rows], ratios, label=name, **style)
    axes.set(yscale="log", ylabel="time, as a multiple of pinwire's", title="An echoed array")
    axes.set_yticks([1, 2, 5, 10, 20, 50, 100], labels=[1, 2, 5, 10, 20, 50, 100])
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right center", frameon=False)
    return figure


def ratios(rows):
    """Each row that has another library as its rival, with the range of its rounds."""
    rows = [row for row in rows if row["against_a_peer"]]
    figure = Figure((8, 1.2 + 0.2 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for place, row in enumerate(rows):
        axes.plot([min(row["ratios"]), max(row["ratios"])], [place] * 2, color="C0", alpha=0.4)
        axes.plot(row["ratio"], place, "o", color="C0")
    axes.set_yticks(range(len(rows)), [f"{row['row']} ({row['best_rival']})" for row in rows])
    axes.set(xscale="log", xlabel="pinwire's time over its best rival's", ylim=(len(rows), -1))
    axes.set_xticks([0.02, 0.05, 0.1, 0.2, 0.5, 1, 2], labels=[0.02, 0.05, 0.1, 0.2, 0.5, 1, 2])
    axes.tick_params(labelsize=8)
    axes.axvline(1, color="black", linewidth=1)
    axes.grid(alpha=0.3)
    return figure


def main(run, folder):
    rows = [row for row in json.loads(run.read_text())["rows"] if "pinwire" in row["medians"]]
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "pinwire"})
    for draw in echoes, ratios:
        draw(rows).savefig(folder / f"{draw.__name__}.svg", metadata={"Date": None})


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*map(Path, sys.argv[1:]))
