"""What the study magics do."""

import ast
from collections.abc import Callable
from functools import partial

from IPython.core.interactiveshell import InteractiveShell
from IPython.display import display


def compiled(shell: InteractiveShell, source: str) -> Callable[[], object]:
    """A cell's body as a function. It runs among the notebook's variables, and may set them."""
    # The blank line stands for the magic's own, so that tracebacks give the cell's line numbers.
    lead = 1 + len(source) - len(source.lstrip("\n"))
    python = "\n" * lead + shell.transform_cell(source)
    name = shell.compile.cache(python)
    tree = shell.transform_ast(ast.parse(python, name))
    return partial(exec, shell.compile(tree, name, "exec"), shell.user_global_ns, shell.user_ns)


def show(finding: object) -> None:
    display(finding)
