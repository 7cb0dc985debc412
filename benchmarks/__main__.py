"""The command line."""

import dataclasses
import fnmatch
import json
import os
import sys
from contextlib import closing
from pathlib import Path

import click

from benchmarks.groups import GROUPS, gpu
from benchmarks.harness import report
from benchmarks.harness.rounds import ROUNDS, Runner
from benchmarks.harness.rows import Entry, at_most


def select(groups, patterns, rivals_only):
    def matches(pattern, group, row):
        return any(
            fnmatch.fnmatch(name.lower(), pattern.lower()) for name in (group.name, row.name)
        )

    for pattern in patterns:
        if not any(matches(pattern, group, row) for group in groups for row in group.rows):
            raise click.UsageError(f"no group or row is called {pattern!r}; --list names them")
    for group in groups:
        rows = [
            dataclasses.replace(row, others={}) if rivals_only else row
            for row in group.rows
            if any(matches(pattern, group, row) for pattern in patterns or ["*"])
        ]
        if rows:
            yield dataclasses.replace(group, rows=rows)


def beside_release(group):
    """The same rows, with the pinwire of `.venv-release` as their only rival."""
    rows = []
    for row in group.rows:
        ours = row.subject
        peer = dataclasses.replace(ours.peer, environment="release")
        rivals = {"release": Entry(peer, ours.work, **ours.arguments)}
        if row.figure == "seconds":
            rows.append(dataclasses.replace(row, target=at_most(1), rivals=rivals, others={}))
    return dataclasses.replace(group, rows=rows)


@click.command()
@click.argument("names", nargs=-1)
@click.option("--list", "listing", is_flag=True, help="Name the groups and their rows.")
@click.option(
    "--gpu", "on_gpu", is_flag=True, help="The groups that need a real GPU, and no other."
)
@click.option("--rounds", type=click.IntRange(1), help=f"Default: {ROUNDS} for most rows.")
@click.option("--quick", is_flag=True, help="One short round: shows only that everything runs.")
@click.option("--rivals-only", is_flag=True, help="Leave out the columns that no target needs.")
@click.option("--release", is_flag=True, help="Compare with a release: see make bench-release.")
@click.option("--markdown", is_flag=True, help="Print the tables as Markdown.")
@click.option(
    "--json",
    "json_file",
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    help="Write every sample.",
)
def main(names, listing, on_gpu, rounds, quick, rivals_only, release, markdown, json_file):
    """Measures the groups or rows that NAMES match (such as pingpong, or 'echo-*KiB'), or all.

    The exit status is 1 unless every target is met.
    """
    groups = list(select(gpu.groups() if on_gpu else GROUPS, names, rivals_only))
    if release:
        groups = [group for group in map(beside_release, groups) if group.rows]
    if listing:
        for group in groups:
            print(f"{group.name}: {' '.join(row.name for row in group.rows)}")
        return
    if on_gpu and (obstacle := gpu.obstacle()):
        raise click.ClickException(obstacle)
    cores = sorted(os.sched_getaffinity(0))[:2]
    if len(cores) < 2:
        raise click.UsageError("the benchmarks need two cores, and this process may use only one")
    setting = report.setting(groups, cores) | (gpu.setting() if on_gpu else {})
    print("".join(f"- {name}: {value}\n" for name, value in setting.items()), flush=True)

    records = []
    for group in groups:
        runner = Runner(cores, rounds or (1 if quick else None), 0.01 if quick else 0.05)
        results = []
        with closing(runner):
            for row in group.rows:
                results.append(runner.measure(row))
                records.append(report.record(group, results[-1]))
                if json_file:  # after each row, since a run may be cut short
                    run = {"setting": setting, "quick": quick, "rows": records}
                    json_file.write_text(json.dumps(run, indent=1))
        print(report.table(group, results, markdown), end="\n\n", flush=True)
    unmet = [f"{one['row']} ({one['verdict']})" for one in records if one["verdict"] != "met"]
    print(f"{len(records) - len(unmet)} of {len(records)} targets met.")
    if unmet:
        print(f"Not met: {', '.join(unmet)}")
        sys.exit(1)


main(prog_name="python -m benchmarks")
