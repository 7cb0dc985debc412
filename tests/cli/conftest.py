import json
import os
import sys
from typing import NamedTuple

import pytest

from pinwire.cli import main


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    def error(self, status):
        """The one line that a failed command printed."""
        assert (self.status, self.out) == (status, "")
        (line,) = self.err.splitlines()
        assert line.startswith("pinwire: error: ")
        return line


@pytest.fixture
def cli(wire, tmp_path):
    """Runs the command in a forked process, after `prepare()`, with these variables."""

    def run(*arguments, prepare=lambda: None, encoding="utf-8", **variables):
        out, err, status = (tmp_path / name for name in ("stdout", "stderr", "status"))

        def command():
            os.environ.pop("FORCE_COLOR", None)
            os.environ.update(variables, COLUMNS="200")
            with open(out, "w", encoding=encoding) as sys.stdout, open(err, "w") as sys.stderr:
                prepare()
                status.write_text(str(main([str(argument) for argument in arguments])))
            sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__

        wire.fork(command).finish()
        return Outcome(int(status.read_text()), out.read_text(), err.read_text())

    return run
