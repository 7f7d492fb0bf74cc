"""Options that several commands share, and what `--save` and `--json` do."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from ..devices.selection import parse_choice
from ..errors import GpuEnergyError
from ..system.arguments import Option
from .terminal import note

if TYPE_CHECKING:
    from ..measurement import Measurement
    from ..studies.study import Study

_Command = TypeVar("_Command", bound=Callable[..., Any])
PATH = click.Path(path_type=Path, readable=False)
GPUS_HELP = 'CUDA ordinals (0,1), UUIDs or "all".'


def option(
    usage: str,
    help_text: str,
    parse: Callable[..., object] | None = None,
    key: str = "",
    **settings: Any,
) -> Callable[[_Command], _Command]:
    """Add an `Option` to a command. `parse` may be a click type, and `settings` go to click."""
    declared = Option(usage, help_text, parse, key)

    def checked(text: str) -> object:
        try:
            return parse(text) if parse else text
        except GpuEnergyError as error:
            raise click.BadParameter(str(error)) from None  # click adds the option's name

    if declared.metavar:
        kind = parse if isinstance(parse, click.ParamType) else checked
        settings |= {"type": kind, "metavar": declared.metavar}
    else:
        settings |= {"is_flag": True}
    return click.option(declared.flag, declared.name, help=help_text, **settings)


def gpus_option(help_text: str) -> Callable[[_Command], _Command]:
    def checked(text: str) -> str:
        parse_choice(text)
        return text

    return option("--gpus LIST", help_text, checked)


def save_option(*, single: bool = False) -> Callable[[_Command], _Command]:
    """`single` says that the result is one measurement, which has more formats than a study."""
    formats = ".md, .tex or .trace (for Perfetto)" if single else ".md or .tex"
    help_text = f"Write .json, .csv, .html, .svg, {formats}. May be repeated."
    return option("--save FILE", help_text, PATH, "targets", multiple=True)


def json_option(help_text: str = "Print the result as JSON.") -> Callable[[_Command], _Command]:
    return option("--json", help_text, key="as_json")


def check_targets(
    targets: Sequence[Path], inputs: Sequence[str | os.PathLike[str]] = (), *, single: bool = False
) -> None:
    """Refuse, before the work is done, a file that cannot be saved or that is an input."""
    for target in targets:
        from ..formats import saving  # `run` starts sooner if there is nothing to save

        saving.check_target(target, saving.MEASUREMENT_SUFFIXES if single else saving.SUFFIXES)
        if target.exists() and any(os.path.exists(one) and target.samefile(one) for one in inputs):
            raise GpuEnergyError(f"--save {target} would replace an input. Choose another name.")


def json_of(result: "Measurement | Study") -> bytes:
    from ..formats import measurement_json
    from ..measurement import Measurement, result_of

    if isinstance(result, Measurement):
        return measurement_json.encode(result_of(result))
    return result.to_json()


def show_and_save(result: "Measurement | Study", targets: Sequence[Path], as_json: bool) -> None:
    for target in targets:  # first, since a reader such as `head` may close the output early
        result.save(target)
    click.echo(json_of(result) if as_json else repr(result))
    for target in targets:
        note(f"Saved {target}")
