"""The `pinwire` command."""

import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

import click
from click.core import ParameterSource

from pinwire._devices.names import parse_device
from pinwire._options import resolve
from pinwire._wireup.tcp_address import FORM, HostAddress
from pinwire.cli import parameters
from pinwire.cli.bench import collectives, measure, plot, remote
from pinwire.cli.bench import report as bench_report
from pinwire.cli.children import ChildError
from pinwire.cli.info import checks
from pinwire.cli.info import report as info_report
from pinwire.cli.info.finding import State
from pinwire.errors import PinwireError

__all__ = ["main"]

_INTERRUPTED = 130
_json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, not a table.")


@click.group(invoke_without_command=True, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="pinwire", message="pinwire %(version)s")
@click.pass_context
def _group(context: click.Context) -> None:
    """Move arrays between processes: see what works on this machine, and how fast."""
    if context.invoked_subcommand is None:
        click.echo(context.get_help())


@_group.command("info")
@_json_option
def _info(as_json: bool) -> int:
    """Say what works here, and what to do about the rest."""
    _check_variables()
    findings = checks.run()
    (info_report.print_json if as_json else info_report.print_table)(findings)
    return int(any(finding.state is State.FAILED for finding in findings.values()))


@_group.command("bench")
@click.option(
    "--sizes",
    metavar="SIZE,...",
    multiple=True,
    default=["8, 1k, 64k, 1MiB, 16MiB, 64MiB"],
    show_default=True,
    callback=parameters.sizes,
    help="Message sizes.",
)
@click.option(
    "--seconds",
    metavar="SECONDS",
    default="8",
    show_default=True,
    callback=parameters.seconds,
    help="Time to spend on all sizes together.",
)
@_json_option
@click.option(
    "--plot",
    "plot_file",
    metavar="FILE",
    callback=parameters.plot_file,
    help=f"Also draw the results, as {', '.join(plot.FORMATS)}.",
)
@click.option(
    "--device",
    metavar="DEVICE",
    default="cpu",
    show_default=True,
    help="Where both processes keep the arrays, such as cuda:0.",
)
@click.option(
    "--listen",
    metavar=FORM,
    callback=parameters.host,
    help="Be the far end of one run between two hosts.",
)
@click.option(
    "--connect",
    metavar=FORM,
    callback=parameters.host,
    help="Measure against the host that listens there.",
)
@click.option(
    "--ranks",
    metavar="N",
    type=click.IntRange(2, 256),
    help="Time the collectives of a group of N processes instead.",
)
def _bench(
    sizes: list[int],
    seconds: float,
    as_json: bool,
    plot_file: Path | None,
    device: str,
    listen: HostAddress | None,
    connect: HostAddress | None,
    ranks: int | None,
) -> None:
    """Time pinwire beside multiprocessing.Pipe, checking the bytes.

    Arrays go back and forth between two processes. PINWIRE_* variables apply, and a run between
    two hosts needs the same PINWIRE_AUTHKEY on both.
    """
    _check_variables()
    if listen is not None:
        _refuse_others("listen")
        remote.serve(listen, lambda address: print("Listening at", address, flush=True))
        return
    try:
        device = str(parse_device(device))
    except ValueError as error:
        raise click.UsageError(f"--device: {error}") from None
    if device != "cpu" and connect is not None:
        raise click.UsageError("--device is for a run on one host, and not for --connect")
    if ranks is not None:
        if device != "cpu" or connect is not None:
            raise click.UsageError("--ranks runs in host memory, without --device or --connect")
        timed = collectives.run(ranks, sizes, seconds)
        (collectives.print_json if as_json else collectives.print_table)(timed)
        if plot_file is not None:
            collectives.draw(timed).savefig(plot_file)
        return
    with bench_report.progress_bar() as show_progress:
        if connect is None:
            results = measure.run(sizes, seconds, show_progress, device)
        else:
            results = remote.run(connect, sizes, seconds, show_progress)
    (bench_report.print_json if as_json else bench_report.print_table)(results)
    if plot_file is not None:
        plot.draw(results).savefig(plot_file)


def _refuse_others(name: str) -> None:
    context = click.get_current_context()
    for option in context.command.params:
        given = context.get_parameter_source(option.name or "") is ParameterSource.COMMANDLINE
        if given and option.name != name:
            raise click.UsageError(f"{option.opts[0]} is for the other host, and not for --{name}")


def _check_variables() -> None:
    """Reports on the PINWIRE_* variables once, not at each connection."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            resolve({})
        except ValueError as error:
            raise click.UsageError(str(error)) from None
    for warning in caught:
        _say("warning", warning.message)
    warnings.filterwarnings("ignore", ".* is not a pinwire option")


def _say(kind: str, text: object) -> None:
    print(f"pinwire: {kind}:", *str(text).splitlines(), file=sys.stderr)


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the command line, and returns the exit status."""
    try:
        with warnings.catch_warnings():
            return _group.main(arguments, "pinwire", standalone_mode=False) or 0
    except click.ClickException as error:
        _say("error", error.format_message())
        return error.exit_code
    except (PinwireError, ChildError, measure.BenchError, OSError, MemoryError) as error:
        _say("error", str(error) or type(error).__name__)
        return 1
    except EOFError:
        _say("error", "the run did not finish: the peer has gone")
        return 1
    except (click.Abort, KeyboardInterrupt):
        print("pinwire: interrupted", file=sys.stderr)
        return _INTERRUPTED
