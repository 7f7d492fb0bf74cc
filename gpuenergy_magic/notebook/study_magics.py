"""The magics that turn measurements into decisions."""

from IPython.core.interactiveshell import InteractiveShell


def load(shell: InteractiveShell) -> None:
    pass


def unload(shell: InteractiveShell) -> None:
    pass
