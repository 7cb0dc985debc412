"""The findings as a table or as JSON."""

import dataclasses
import json
from collections.abc import Mapping

from rich.table import Table
from rich.text import Text

from pinwire.cli import text
from pinwire.cli.info.checks import Check
from pinwire.cli.info.finding import Finding, State

_COLOURS = {
    State.OK: "green",
    State.ABSENT: "dim",
    State.LIMITED: "yellow",
    State.FAILED: "red",
    State.UNKNOWN: "blue",
}


def print_table(findings: Mapping[Check, Finding]) -> None:
    console = text.console()
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(no_wrap=True)
    table.add_column(overflow="fold")
    for check, finding in findings.items():
        detail = finding.summary
        if finding.state is not State.OK:
            detail += f"\nWhy: {finding.why}\nTo do: {finding.advice}"
        detail = detail.encode(console.encoding, "backslashreplace").decode(console.encoding)
        table.add_row(check.title, Text(finding.state, _COLOURS[finding.state]), detail)
    console.print(table)


def print_json(findings: Mapping[Check, Finding]) -> None:
    document = {check.key: dataclasses.asdict(finding) for check, finding in findings.items()}
    print(json.dumps(document, indent=2), flush=True)
