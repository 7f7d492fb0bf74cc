"""The part of `check` that reads slurm.conf."""

import os
import re
from collections.abc import Iterator
from glob import escape, glob
from pathlib import Path

from ..allocation.slurm_files import expand, prolog_runs_on_every_node, read_lines, setting
from ..config import Config
from ..records.site_location import MARK, script_text, scripts_named
from .check_levels import NOTE, OK, PROBLEM, WARNING, Findings
from .install import HOOKS

_MOST_SCRIPTS_BETWEEN, _LONGEST_SCRIPT_BYTES = 2, 1 << 20
_IN_RECORDS = {"accounts", "all", "jobs", "usage", "users"}
"""The values of PrivateData that hide something which a record tells."""


def leads_to(slurm_conf: str, key: str, own: Path) -> bool:
    """Whether a setting such as `prolog` names one of our scripts, or a script that calls it.

    A script is taken to run the hook files that it names, and all in a folder such as prolog.d.
    """
    paths = set(scripts_named(slurm_conf, key))
    for _ in range(_MOST_SCRIPTS_BETWEEN):
        codes = {path: _code(path) for path in paths}
        if own in paths or any(str(own) in code for code in codes.values()):
            return True
        paths = {found for path, code in codes.items() for found in _files_named(path, code)}
    return own in paths


def _code(path: Path) -> str:
    """A site's script without its comments. Any other file has none."""
    if not (os.path.isfile(path) and os.path.getsize(path) <= _LONGEST_SCRIPT_BYTES):
        return ""
    text = script_text(path)
    return "" if MARK in text else os.fsdecode(re.sub(rb"(?m)(^|\s)#.*", b"", text))


def _files_named(script: Path, code: str) -> Iterator[Path]:
    for word in set(re.findall(r"[\w./*-]+", code)):
        # Other words may lead to users' files, or to a share that is stalled.
        if ".d/" in f"{word}/" or re.search("prolog|epilog|health|gpuenergy", word, re.IGNORECASE):
            # It may come after a variable, as in "$here/prolog.d".
            for pattern in {os.path.join("/", word), f"{escape(str(script.parent))}/{word}"}:
                for name in (*glob(pattern), *glob(f"{pattern}/*")):
                    yield Path(os.path.realpath(name))


def slurm_findings(slurm_conf: str, hooks: Path, config: Config, node: str) -> Findings:
    if not (lines := read_lines(Path(slurm_conf)) if slurm_conf else []):
        yield PROBLEM, "No slurm.conf could be read. Set SLURM_CONF to its path."
        return
    if not any(node in expand(line.get("nodename", "")) for line in lines):
        yield WARNING, f"{slurm_conf} has no node {node}. Unless it is a dynamic node, give --node."
    for hook in HOOKS:
        own, scripts = hooks / hook, scripts_named(slurm_conf, hook)
        if leads_to(slurm_conf, hook, own):
            yield OK, f"{hook.title()} runs {own}."
        else:
            mend = f"Call it from {scripts[0]}" if scripts else f"Add {hook.title()}={own}"
            yield PROBLEM, f"{slurm_conf} does not lead to {own}. {mend}."
        if sum(hook in line for line in lines) > 1:
            yield NOTE, f"Before Slurm 24.05, only the last {hook.title()}= line counts."
        limit_s = setting(lines, f"{hook}timeout") or setting(lines, "prologepilogtimeout")
        if limit_s.isdecimal() and 0 < int(limit_s) <= config.time_limit_s:
            mend = "Lower time_limit_s, or raise Slurm's timeout"
            yield PROBLEM, f"Slurm drains the node if the {hook} takes {limit_s} s. {mend}."
    if prolog_runs_on_every_node(lines):
        yield OK, "PrologFlags runs the prolog on every allocated node."
    else:
        mend = f"Add PrologFlags=Alloc to {slurm_conf}"
        yield PROBLEM, f"A node with no step goes unmeasured. {mend}."
    if "runinjob" in setting(lines, "prologflags").lower():
        yield PROBLEM, "RunInJob kills the sampler, and may renumber the GPUs. Remove the flag."
    flush, interval_s = hooks / "flush", setting(lines, "healthcheckinterval")
    if leads_to(slurm_conf, "healthcheckprogram", flush) and interval_s.strip("0"):
        yield OK, f"HealthCheckProgram runs {flush} every {interval_s} s."
    else:
        yield NOTE, f"Unless cron runs {flush}, a delayed record waits for the next GPU job."
    private = setting(lines, "privatedata")
    if _IN_RECORDS & set(private.lower().split(",")) and config.readers == "everyone":
        mend = 'Set readers = "owner" or a group, and own_jobs = true'
        yield WARNING, f"PrivateData={private}, but every user can read every record. {mend}."
