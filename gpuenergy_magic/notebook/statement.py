"""Code that a magic runs itself, as `%time` does."""

import ast
from collections.abc import Callable
from typing import Any, TypeVar

from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell

from .flags import usage_errors

_Outcome = TypeVar("_Outcome")
_ASSIGNMENTS = (ast.Assign, ast.AnnAssign, ast.AugAssign)


class Statement:
    """Code that is compiled at once, so that neither compiling nor a syntax error is measured."""

    def __init__(
        self, shell: InteractiveShell, source: str, local_ns: dict[str, Any] | None = None
    ) -> None:
        """`local_ns` holds the variables of the function that the magic stands in, if any."""
        __tracebackhide__ = True
        ipython: Any = shell  # these methods have no annotations
        # The transform drops leading blank lines, which would shift a traceback's numbers.
        blank = source[: len(source) - len(source.lstrip())].count("\n")
        python = "\n" * blank + ipython.transform_cell(source).lstrip("\n")
        # The cell's number. IPython releases differ in when they advance `execution_count`.
        number = len(shell.user_ns.get("_ih", ())) - 1
        name = ipython.compile.cache(python, number, raw_code=source)
        tree = ipython.transform_ast(ipython.compile.ast_parse(python, name))
        self._scopes = (shell.user_global_ns, shell.user_ns)
        if local_ns is not None and local_ns is not shell.user_ns:
            self._scopes = _scopes_in_a_function(tree, shell.user_global_ns, local_ns)
        last = None
        if tree.body and isinstance(final := tree.body[-1], ast.Expr) and not _is_silenced(python):
            last, tree.body = final.value, tree.body[:-1]
        self._body = ipython.compile(tree, name, "exec")
        self._value = last and ipython.compile(ast.Expression(last), name, "eval")

    def run(self) -> Any:
        """Run the code, and return the value of its last expression, if it ends in one."""
        __tracebackhide__ = True
        exec(self._body, *self._scopes)
        return eval(self._value, *self._scopes) if self._value else None


def _is_silenced(python: str) -> bool:
    """Whether a semicolon follows the last statement."""
    last = ast.parse(python).body[-1]
    line = python.encode().splitlines()[(last.end_lineno or 1) - 1]
    return line[last.end_col_offset :].lstrip().startswith(b";")


def _scopes_in_a_function(
    tree: ast.Module, global_ns: dict[str, Any], local_ns: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return scopes in which code can read a function's variables, and refuse to set any."""
    nodes = list(ast.walk(tree))
    declared = {name for node in nodes if isinstance(node, ast.Global) for name in node.names}
    if isinstance(last := tree.body[-1] if tree.body else None, _ASSIGNMENTS):
        targets = last.targets if isinstance(last, ast.Assign) else [last.target]
        for node in (node for target in targets for node in ast.walk(target)):
            is_set = isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
            if is_set and (name := ast.unparse(node)) not in (*declared, "_"):
                raise UsageError(
                    f"Inside a function, a magic cannot set {name}. Write `{name} = %gpuenergy "
                    "expression`, or put the statement under `with gpuenergy_magic.measure():`."
                )
    # A comprehension or a lambda sees only the global scope, so the locals are copied into it.
    return (global_ns if declared else {**global_ns, **local_ns}), local_ns


def run_study(study: Callable[..., _Outcome], *args: Any, **kw: Any) -> _Outcome:
    """Call a function that runs a `Statement`. An error's traceback starts at the user's code."""
    __tracebackhide__ = True
    try:
        with usage_errors():
            return study(*args, **kw)
    except BaseException as error:
        link = error.__traceback__
        while link and link.tb_frame.f_code is not Statement.run.__code__:
            link = link.tb_next
        if link:
            error.with_traceback(link.tb_next)
        raise error  # a bare raise would bring the old traceback back on Python 3.10
