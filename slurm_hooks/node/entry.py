"""The entry point that is named in the scripts that release 0.1.0 installed."""

from ..hooks.script_entry import main

__all__ = ["main"]
