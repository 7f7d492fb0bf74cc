"""Starting a fresh interpreter on one of our functions."""

import os
import sys

_PACKAGE_PARENT = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
_BOOTSTRAP = (
    "import importlib, os, sys; sys.path += sys.argv[1].split(os.pathsep); "
    "importlib.import_module(sys.argv[2]).main(*sys.argv[3:])"
)


def python_command(module: str, *arguments: str) -> list[str]:
    """A command line that calls `module.main(*arguments)`.

    It finds the packages that this process finds, but runs no start-up file and no main module,
    and a user's own `json.py` cannot shadow the standard library.
    """
    search = [entry for entry in sys.path if os.path.isabs(entry)] + [_PACKAGE_PARENT]
    path = os.pathsep.join(search)
    return [sys.executable, "-I", "-S", "-c", _BOOTSTRAP, path, module, *arguments]
