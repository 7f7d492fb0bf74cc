"""What a part of `check` yields: a level, and a sentence or two."""

from collections.abc import Iterator

OK, NOTE, WARNING, PROBLEM = "ok", "note", "WARNING", "PROBLEM"
"""Only a problem makes `check` fail. A warning is of something that the site may have chosen."""
Findings = Iterator[tuple[str, str]]
