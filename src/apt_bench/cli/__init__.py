"""The command line. Each command imports its work when it runs, so that `--help` is instant."""

import io
import os
import sys
import warnings
from typing import Annotated, NoReturn

import typer

import apt_bench
from apt_bench.cli import (
    bench,
    distil,
    download,
    evaluate,
    finetune,
    generate,
    leaderboard,
    paper,
    publish,
    show,
    study,
    synth,
)
from apt_bench.cli.options import Commands
from apt_bench.runtime.errors import EnvironmentFailure, InputError
from apt_bench.runtime.markup import terminal_text

app = typer.Typer(
    cls=Commands,
    help="Measure how image classifiers hold up against edits that keep a photo's class.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("generate")(generate.command)
app.command("eval")(evaluate.command)
app.command("leaderboard")(leaderboard.command)
app.command("show")(show.command)
app.command("download")(download.command)
app.command("publish")(publish.command)
app.command("paper")(paper.command)
app.command("finetune")(finetune.command)
app.command("distil")(distil.command)
app.command("bench")(bench.command)
app.command("bench-pgd")(bench.pgd_command)
app.add_typer(study.app, name="study")
app.add_typer(synth.app, name="synth")


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"apt-bench {apt_bench.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit."),
    ] = False,
) -> None:
    pass


def main(args: list[str] | None = None) -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            # Windows writes to a pipe or a file in cp1252, which lacks most names and symbols.
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    warnings.filterwarnings("ignore", r"Image size \(\d+ pixels\)")  # photos have a limit of our own
    for library in ("TRANSFORMERS", "DIFFUSERS"):
        os.environ.setdefault(f"{library}_VERBOSITY", "error")
    try:
        app(args, prog_name="apt-bench")
    except InputError as error:
        _fail(str(error), 2)
    except (EnvironmentFailure, OSError) as error:
        _fail(str(error), 3)
    except Exception as error:
        if isinstance(error, MemoryError) or any(
            s in str(error) for s in ("out of memory", "allocate memory")
        ):
            _fail("Out of memory. Free some and run the same command again; finished work is kept.", 3)
        # Python's own status for a crash is 1, which a release gate would read as a missed threshold.
        sys.excepthook(type(error), error, error.__traceback__)
        sys.exit(3)


def _fail(message: str, status: int) -> NoReturn:
    print(*map(terminal_text, f"Error: {message}".split("\n")), sep="\n", file=sys.stderr)
    sys.exit(status)
