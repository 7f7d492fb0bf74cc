"""Starting a fresh interpreter on one of our functions."""

import os
import sys

_PACKAGE_PARENT = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
_BOOTSTRAP = (
    "import importlib, os, sys; sys.path += sys.argv[1].split(os.pathsep); "
    "importlib.import_module(sys.argv[2]).main(*sys.argv[3:])"
)
_DETACH = "import os; os.fork() and os._exit(0); print(os.getpid(), flush=True); "


def python_command(module: str, *arguments: str, detach: bool = False) -> list[str]:
    """A command line that calls `module.main(*arguments)`.

    It finds the packages that this process finds, but runs no start-up file and no main module,
    and a user's own `json.py` cannot shadow the standard library. With `detach` the command ends at
    once, and leaves an orphan that prints its id and makes the call.
    """
    search = [entry for entry in sys.path if os.path.isabs(entry)] + [_PACKAGE_PARENT]
    path = os.pathsep.join(search)
    code = _DETACH + _BOOTSTRAP if detach else _BOOTSTRAP
    return [sys.executable, "-I", "-S", "-c", code, path, module, *arguments]
