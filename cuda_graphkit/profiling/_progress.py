"""Progress bars, which show only on a terminal."""

from rich.console import Console
from rich.progress import Progress


def progress() -> Progress:
    console = Console(stderr=True)
    return Progress(console=console, transient=True, disable=not console.is_terminal, redirect_stdout=False)
