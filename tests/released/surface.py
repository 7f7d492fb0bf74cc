"""Everything that a program can rely on, as lines of text, found through public names alone.

At a release, `python tests/released/surface.py > tests/released/surface.txt` pins what it adds.
"""

import inspect
import json
import os
import re
import sys
import tempfile
from pathlib import Path

import click
from IPython.core.interactiveshell import InteractiveShell

import gpuenergy_magic as ge
from gpuenergy_magic.cli.main import main as gpuenergy
from slurm_hooks.cli import main as gpuenergy_slurm
from tests.cli.commands import run_in_process

SAMPLES = Path(__file__).parents[1] / "samples"
SAVED = (
    "measurement-v1",
    "measurement-v1-live",
    "repeat-1",
    "comparison-1",
    "sweep-1",
    "session-1",
    "total-1",
    "step-profile-1",
)


def _kind(sample):
    return re.sub(r"-v?1.*", "", sample)


def _arguments(name, function):
    yield name
    for place, one in enumerate(inspect.signature(function).parameters.values()):
        if one.kind != one.KEYWORD_ONLY:
            yield f"{name}: argument {place} is {one.name}"
        yield f"{name}({one.name})"  # an argument that was required may gain a default
        if one.default is not one.empty:
            yield f"{name}({one.name}={one.default!r})"


def _public(value):
    return [name for name in dir(value) if not name.startswith("_")]


def names():
    for name in ge.__all__:
        value = getattr(ge, name)
        if value is ge.GpuEnergyError:
            yield f"ge.{name}"
            continue
        yield from _arguments(f"ge.{name}", value)
        for member in _public(value) if inspect.isclass(value) else ():
            if inspect.isroutine(getattr(value, member)):
                yield from _arguments(f"ge.{name}.{member}", getattr(value, member))


def _attributes(path, value):
    if isinstance(value, list):
        yield from (line for one in value for line in _attributes(f"{path}[]", one))
    elif type(value).__module__.startswith("gpuenergy_magic"):
        for name in _public(value):
            yield f"{path}.{name}"
            if name not in ("runs", "result"):
                yield from _attributes(f"{path}.{name}", getattr(value, name))


def attributes():
    for name in SAVED:
        yield from _attributes(_kind(name), ge.load(SAMPLES / f"{name}.json"))


def flags():
    for program, group in (("gpuenergy", gpuenergy), ("gpuenergy-slurm", gpuenergy_slurm)):
        context = click.Context(group)
        for name in group.list_commands(context):
            yield f"{program} {name}"
            for option in group.get_command(context, name).params:
                if isinstance(option, click.Option):
                    value = "" if option.is_flag else " VALUE"
                    yield from (f"{program} {name} {flag}{value}" for flag in option.opts)


def magics():
    shell = InteractiveShell.instance()
    try:
        for extension in ("gpuenergy_magic", "slurm_hooks"):
            shell.extension_manager.load_extension(extension)
        for kind, prefix in (("line", "%"), ("cell", "%%")):
            for name, magic in shell.magics_manager.magics[kind].items():
                if name.startswith("gpuenergy"):
                    yield prefix + name
                    found = re.findall(r"(?<![\w-])--?[a-z][a-z-]*", magic.__doc__)
                    yield from (f"{prefix}{name} {flag}" for flag in found)
    finally:
        InteractiveShell.clear_instance()


def _keys(path, value):
    if isinstance(value, dict):
        for key, member in value.items():
            yield f"{path}.{key}"
            yield from _keys(f"{path}.{key}", member)
    elif isinstance(value, list):
        yield from (line for one in value for line in _keys(f"{path}[]", one))
    elif value is not None:
        kind = {str: "text", bool: "true or false"}.get(type(value), "a number")
        yield f"{path} is {kind}"


def _columns(name, text):
    header = text.splitlines()[0].split(",")
    return (f"{name}: column {place} is {column}" for place, column in enumerate(header))


def _printed(program, *arguments):
    outcome = run_in_process(program, *arguments)
    assert outcome.exit_code == 0, outcome.output
    return outcome.stdout


def saved_files(directory):
    for sample in SAVED:
        name, loaded = _kind(sample), ge.load(SAMPLES / f"{sample}.json")
        for suffix in (".json", ".csv"):
            loaded.save(directory / f"saved{suffix}")
        yield from _keys(f"{name}.json", json.loads((directory / "saved.json").read_text()))
        yield from _columns(f"{name}.csv", (directory / "saved.csv").read_text())


def printed(directory):
    """It needs GPUENERGY_SIMULATE."""
    for command in ("devices", "limit"):
        yield from _keys(f"{command} --json", json.loads(_printed(gpuenergy, command, "--json")))
    record = (SAMPLES / "job-record-v1.jsonl").read_text()
    job = json.loads(record)
    directory /= "accounting"
    folder = directory / "jobs" / str(job["job_id"] // 10_000)
    folder.mkdir(parents=True)
    (folder / f"2026-01.{job['cluster']}.{job['node']}.jsonl").write_text(record)
    report = ("report", "--accounting-dir", str(directory), "--no-sacct")
    for name, choice in (("job", ("--job", str(job["job_id"]))), ("totals", ("--by", "account"))):
        text = _printed(gpuenergy_slurm, *report, *choice, "--json")
        yield from _keys(f"report {name} --json", json.loads(text))
        text = _printed(gpuenergy_slurm, *report, *choice, "--csv")
        yield from _columns(f"report {name} --csv", text)


def surface(directory):
    parts = (names(), attributes(), flags(), magics(), saved_files(directory), printed(directory))
    return {line for part in parts for line in part}


if __name__ == "__main__":
    os.environ["GPUENERGY_SIMULATE"] = "1"
    with tempfile.TemporaryDirectory() as scratch:
        sys.stdout.write("".join(f"{line}\n" for line in sorted(surface(Path(scratch)))))
