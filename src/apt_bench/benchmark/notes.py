"""Notes and progress bars, on standard error."""

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

# Without markup, brackets in a user's file or model name stay text.
stderr = Console(stderr=True, markup=False, highlight=False, emoji=False)


def note(text: str) -> None:
    stderr.print(text, soft_wrap=True)


def progress_bar() -> Progress:
    """Tasks need a `detail` field."""
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        TextColumn("{task.fields[detail]}", markup=False),
        console=stderr,
        speed_estimate_period=24 * 3600,  # one photo can take longer than the default window
        redirect_stdout=False,
    )
