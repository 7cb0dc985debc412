"""Results as text, Markdown and JSON."""

import os
import platform
import re
from pathlib import Path

from benchmarks.harness.peers import versions
from benchmarks.harness.rows import size_text


def setting(groups, cores):
    """What a reader needs to repeat the run."""
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    entries = [entry for group in groups for row in group.rows for entry in row.entries().values()]
    found = {versions(entry.peer) for entry in entries}
    options = {name: value for name, value in os.environ.items() if name.startswith("PINWIRE_")}
    options.pop("PINWIRE_AUTHKEY", None)
    return {
        "processor": model[1] if model else platform.machine(),
        "cores": f"{cores[0]} and {cores[1]} of {os.cpu_count()}",
        "Linux": platform.release(),
        "Python": platform.python_version(),
        "packages": ", ".join(sorted({one for text in found if text for one in text.split(", ")})),
        "options": " ".join(f"{name}={value}" for name, value in options.items()) or "defaults",
    }


def figure_text(figure, value):
    if figure == "bytes":
        return size_text(value)
    if figure != "seconds":
        return f"{value:g}"
    value, unit = (value * 1e3, "ms") if value >= 1e-3 else (value * 1e6, "µs")
    return f"{value:,.0f} {unit}" if value >= 99.95 else f"{value:#.3g} {unit}"


def _cell(result, column):
    if column in result.samples:
        return figure_text(result.row.figure, result.median(column))
    return result.absent.get(column, "")


def _ratio(result):
    if result.ratio is None:
        return ""
    ratios = result.ratios(result.best_rival)
    spread = f" ({min(ratios):#.3g} to {max(ratios):#.3g})" if len(ratios) > 1 else ""
    return f"{result.ratio:#.3g}{spread}"


def _method(group, results):
    # The examples' tables share one name.
    names = [row.name for row in group.rows] if group.name == "examples" else [group.name]
    counts = sorted({len(result.samples.get("pinwire", ())) for result in results})
    rounds = "1 round" if counts == [1] else f"{' or '.join(map(str, counts))} rounds"
    return f'`make bench ARGS="{" ".join(names)}"`, {rounds}'


def table(group, results, markdown):
    columns = list(dict.fromkeys(column for result in results for column in result.row.entries()))
    lines = [["Work", *columns, "Ratio", "Target", "Result"]]
    for result in results:
        figures = [_cell(result, column) for column in columns]
        row = result.row
        lines.append([row.title, *figures, _ratio(result), row.target.text, result.verdict])
    if markdown:
        lines.insert(1, ["---", *["---:"] * len(columns), "---", "---", "---"])
        heading = f"### {group.title}\n\n{_method(group, results)}\n"
        return "\n".join([heading, *(f"| {' | '.join(line)} |" for line in lines)])
    widths = [max(map(len, cells)) for cells in zip(*lines, strict=True)]
    padded = [
        "  ".join(
            cell.rjust(width) if 0 < place <= len(columns) else cell.ljust(width)
            for place, (cell, width) in enumerate(zip(line, widths, strict=True))
        ).rstrip()
        for line in lines
    ]
    return "\n".join([f"{group.name}: {group.title}", *padded])


def record(group, result):
    rival = result.best_rival
    return {
        "group": group.name,
        "row": result.row.name,
        "title": result.row.title,
        "unit": result.row.figure,
        "medians": {column: result.median(column) for column in result.samples},
        "samples": result.samples,
        "absent": result.absent,
        "best_rival": rival,
        "against_a_peer": bool(rival) and result.row.rivals[rival].peer.name != "pinwire",
        "ratios": result.ratios(rival) if rival else [],
        "ratio": result.ratio,
        "target": result.row.target.text,
        "verdict": result.verdict,
    }
