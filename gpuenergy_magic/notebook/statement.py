"""Code that a magic runs itself, as `%time` does."""

import ast
from types import TracebackType
from typing import Any

from IPython.core.interactiveshell import InteractiveShell


class Statement:
    """Code that is compiled at once, so that neither compiling nor a syntax error is measured."""

    def __init__(self, shell: InteractiveShell, source: str) -> None:
        __tracebackhide__ = True
        self._shell = shell
        ipython: Any = shell  # these methods have no annotations
        # The transform drops leading blank lines, which would shift a traceback's numbers.
        blank = source[: len(source) - len(source.lstrip())].count("\n")
        python = "\n" * blank + ipython.transform_cell(source).lstrip("\n")
        # From the history, since releases differ in when they advance `execution_count`.
        number = len(shell.user_ns.get("_ih", ())) - 1
        name = ipython.compile.cache(python, number, raw_code=source)
        tree = ipython.transform_ast(ipython.compile.ast_parse(python, name))
        last = tree.body.pop().value if tree.body and isinstance(tree.body[-1], ast.Expr) else None
        self._body = ipython.compile(tree, name, "exec")
        self._value = last and ipython.compile(ast.Expression(last), name, "eval")

    def run(self, local_ns: dict[str, Any] | None) -> Any:
        """Run the code, and return the value of its last expression, if it ends in one."""
        __tracebackhide__ = True
        scopes = (self._shell.user_global_ns, self._shell.user_ns if local_ns is None else local_ns)
        exec(self._body, *scopes)
        return eval(self._value, *scopes) if self._value else None


def users_part(traceback: TracebackType | None) -> TracebackType | None:
    """A traceback from the user's code on, or all of it if it never reached that code."""
    link = traceback
    while link and link.tb_frame.f_code is not Statement.run.__code__:
        link = link.tb_next
    return link.tb_next if link else traceback
