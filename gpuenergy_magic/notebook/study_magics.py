"""The magics that turn measurements into decisions. What they need is imported on first use."""

from typing import TYPE_CHECKING, Any

from IPython.core.interactiveshell import InteractiveShell

if TYPE_CHECKING:
    from ..study.repeat import Repeated


def run_repeated(shell: InteractiveShell, source: str, **options: Any) -> "Repeated":
    """Repeat a cell's body and show the result. The options are those of `repeat`."""
    from ..study.repeat import repeat
    from .study_commands import compiled, show

    repeated = repeat(compiled(shell, source), **options)
    if not options.get("quiet"):
        show(repeated)
    return repeated


def load(shell: InteractiveShell) -> None:
    pass


def unload(shell: InteractiveShell) -> None:
    pass
