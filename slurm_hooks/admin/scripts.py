"""The installed shell scripts: writing them, and reading what they run and what runs them."""

import os
import re
import shlex
import subprocess
import sys
from collections.abc import Iterator
from glob import escape, glob
from importlib.util import find_spec
from pathlib import Path

from gpuenergy_magic.errors import GpuEnergyError
from gpuenergy_magic.system.files import replace_file
from gpuenergy_magic.system.processes import python_command

from ..site.config import Config, installed_state_dir
from ..site.slurm_conf import MARK, SlurmConf, file_bytes

HOOKS = ("prolog", "epilog")
SCRIPTS = {"prolog": "hook.sh", "epilog": "hook.sh", "flush": "flush.sh", "mail": "mail.sh"}
"""The name of each script's template."""
PACKAGES = (
    *("gpuenergy_magic", "slurm_hooks", "msgspec", "numpy"),
    *("platformdirs", "pynvml", "tomli", "typing_extensions"),
)
"""All that the hooks import, besides the standard library."""
_NEVER_IMPORTED = {"site-packages", "dist-packages", "test"}
_MOST_SCRIPTS_BETWEEN = 2
_LONGEST_SCRIPT_BYTES = 1 << 20


def write_scripts(config_path: Path, config: Config) -> list[Path]:
    """Write the scripts beside the configuration, and return those that changed."""
    # Slurm gives a hook no environment, so whatever this one needs goes into the script.
    entries = os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep)
    libraries = [e for e in entries if os.path.isabs(e) and Path(e, "libnvidia-ml.so.1").exists()]
    values = {
        "config": shlex.quote(str(config_path)),
        "state_dir": shlex.quote(config.state_dir),
        "libraries": shlex.quote(os.pathsep.join(libraries)),
    }
    changed = []
    for hook, template in SCRIPTS.items():
        module = "outputs.mail_body" if hook == "mail" else "node.script_entry"
        command = python_command(f"slurm_hooks.{module}")
        command[-2] = os.pathsep.join(_search_path())
        content = fill_template(template, values | {"hook": hook, "command": shlex.join(command)})
        script = config_path.with_name(hook)
        if file_bytes(script) != content or script.stat().st_mode & 0o777 != 0o755:
            replace_file(script, [content], mode=0o755)
            changed.append(script)
    return changed


def fill_template(template: str, values: dict[str, str]) -> bytes:
    text = Path(__file__).with_name(template).read_text()
    return re.sub(r"@([A-Z_]+)@", lambda name: values[name[1].lower()], text).encode()


def _search_path() -> list[str]:
    """Return the directories that hold `PACKAGES`. Root must import from no other."""
    specs = filter(None, map(find_spec, PACKAGES))
    origins = (Path(spec.origin) for spec in specs if spec.origin)
    homes = [
        origin.parents[1] if origin.stem == "__init__" else origin.parent for origin in origins
    ]
    order = [Path(entry).absolute() for entry in sys.path] + homes
    return [str(home) for home in sorted(set(homes), key=order.index)]


def earlier_state_dir(hooks: Path, config: Config) -> Path | None:
    """Return the state directory that the scripts name, if the configuration has another."""
    named = installed_state_dir(hooks) or Path(config.state_dir)
    return None if named.resolve() == Path(config.state_dir).resolve() else named


def files_run_by(script: Path) -> Iterator[Path]:
    """Yield each file that an installed script has root run.

    They are read from the script itself, since the gpuenergy that checks may be another copy.
    Check each file before taking the next: this runs the interpreter once it has been yielded.
    """
    yield script
    text = script.read_text()
    command = re.search(r"(?m)^set -- (.+)", text)
    libraries = re.search(r"(?m)^(?:hook|config)=.* libraries=(.+)", text)
    if command is None or libraries is None:
        raise GpuEnergyError(f"{script} has been edited. Run `gpuenergy-slurm install` again.")
    python, *_, homes, _module = shlex.split(command[1])
    for folder in _folders(shlex.split(libraries[1])[0]):
        yield from (folder, *filter(Path.exists, folder.iterdir()))
    for home in _folders(homes):
        yield home
        for entry in home.iterdir():
            if entry.name.partition(".")[0] in (*PACKAGES, "__pycache__"):  # numpy.libs too
                yield from _tree(entry)
    if os.path.exists(python):  # or else the self-test says so
        yield from _interpreter(Path(python))


def _interpreter(python: Path) -> Iterator[Path]:
    yield python
    yield from filter(Path.exists, (folder / "pyvenv.cfg" for folder in python.parents[:2]))
    command = [str(python), "-I", "-S", "-c", "import sys; print(*sys.path, sep=':', end='')"]
    for folder in _folders(subprocess.check_output(command, env={}, text=True, timeout=60)):
        yield folder
        for entry in folder.iterdir():
            if entry.name not in _NEVER_IMPORTED:
                yield from _tree(entry)


def _folders(listing: str) -> list[Path]:
    return [Path(entry) for entry in listing.split(os.pathsep) if os.path.isdir(entry)]


def _tree(top: Path) -> Iterator[Path]:
    return filter(Path.exists, (top, *top.rglob("*")))


def settings_in_force(config: Config, slurm_conf: SlurmConf) -> dict[str, str]:
    """Return the running controller's settings by name, or none if we may not ask Slurm."""
    scontrol = os.path.join(os.path.dirname(config.squeue), "scontrol")
    if not (os.path.isabs(scontrol) and os.path.exists(scontrol)):
        return {}
    command, environment = [scontrol, "show", "config"], {"SLURM_CONF": slurm_conf.path}
    try:
        shown = subprocess.check_output(command, env=environment, timeout=20)
    except (OSError, subprocess.SubprocessError):
        raise GpuEnergyError("scontrol did not say which settings Slurm runs with.") from None
    return dict(re.findall(r"(?m)^(\S+) *= *(\S*)", os.fsdecode(shown)))


def leads_to(slurm_conf: SlurmConf, key: str, own: Path) -> bool:
    """Return whether a setting such as `prolog` names our script `own`, or one that calls it.

    A script is taken to run the hook files that it names, and all in a folder such as prolog.d.
    """
    paths = set(slurm_conf.scripts(key))
    for _ in range(_MOST_SCRIPTS_BETWEEN):
        codes = {path: _code(path) for path in paths}
        if own in paths or any(str(own) in code for code in codes.values()):
            return True
        paths = {found for path, code in codes.items() for found in _files_named(path, code)}
    return own in paths


def _code(path: Path) -> str:
    """Return a site's script without its comments, or "" for any other file."""
    if not (os.path.isfile(path) and os.path.getsize(path) <= _LONGEST_SCRIPT_BYTES):
        return ""
    text = file_bytes(path)
    return "" if MARK in text else os.fsdecode(re.sub(rb"(?m)(^|\s)#.*", b"", text))


def _files_named(script: Path, code: str) -> Iterator[Path]:
    for word in set(re.findall(r"[\w./*-]+", code)):
        # Other words may lead to users' files, or to a share that is stalled.
        if ".d/" in f"{word}/" or re.search("prolog|epilog|health|gpuenergy", word, re.IGNORECASE):
            # It may come after a variable, as in "$here/prolog.d".
            for pattern in {os.path.join("/", word), f"{escape(str(script.parent))}/{word}"}:
                for name in (*glob(pattern), *glob(f"{pattern}/*")):
                    yield Path(os.path.realpath(name))
