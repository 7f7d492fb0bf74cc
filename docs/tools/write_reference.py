"""Writes the reference pages that come from docstrings and help texts.

    python docs/tools/write_reference.py            # after changing a docstring or an option
    python docs/tools/write_reference.py --check    # fails if a page is out of date

The pages are committed, so that they can be read in the repository too.
"""

import argparse
import ast
import inspect
import re
import sys
import textwrap
from pathlib import Path

import click

import gpuenergy_magic
import slurm_hooks.cli
from gpuenergy_magic.cli.main import main as gpuenergy_command
from gpuenergy_magic.notebook import flags
from gpuenergy_magic.notebook.extension import GpuEnergyMagics
from gpuenergy_magic.studies.study import Study
from gpuenergy_magic.system.arguments import Option
from slurm_hooks.reports.job_magic import JobMagics

REFERENCE = Path(__file__).parents[1] / "reference"
NOTICE = "<!-- Written by docs/tools/write_reference.py. Edit the docstring or the help text. -->"
ARGUMENT = re.compile(r"^(\w+(?:, \w+)*): ", re.MULTILINE)
LITERAL = re.compile(r"(?<!\S)(--?[a-z][\w-]*|%%?[a-z]\w+|\$\w+|gpuenergy_magic\.\w+\(.*?\))")
MAGICS = {
    "%%gpuenergy": flags.MEASURE,
    "%gpuenergy_compare": flags.COMPARE,
    "%%gpuenergy_sweep": flags.SWEEP,
    "%%gpuenergy_profile": flags.PROFILE,
    "%gpuenergy_session": flags.SESSION,
    "%gpuenergy_last": flags.LAST,
    "%gpuenergy_monitor": flags.MONITOR,
}


def prose(text):
    """Return text as one line of Markdown, with flags and magics as code."""
    pieces = " ".join(text.split()).split("`")
    pieces[::2] = [LITERAL.sub(r"`\g<0>`", one) for one in pieces[::2]]
    pieces = "`".join(pieces).split("`")
    pieces[::2] = [one.replace("*", "\\*").replace("<", "&lt;") for one in pieces[::2]]
    return "`".join(pieces)


def sentence(text):
    """Return prose that starts with a capital. Help texts often do not."""
    line = prose(text)
    return line[0].upper() + line[1:] + ("" if line.endswith((".", "]")) else ".")


def code(text):
    return f"<code>{text.replace('|', '&#124;')}</code>" if "|" in text else f"`{text}`"


def table(heading, rows):
    """Return a table of (name, meaning) rows, or nothing if there are none."""
    lines = [f"| {name} | {sentence(meaning).replace('|', '&#124;')} |" for name, meaning in rows]
    return "\n".join([f"| {heading} | Meaning |", "|---|---|", *lines]) if lines else ""


def fenced(text, language="text"):
    return f"```{language}\n{text}\n```"


def paragraphs(docstring):
    """Yield a docstring's paragraphs as Markdown: examples, tables of arguments, and prose."""
    for paragraph in inspect.cleandoc(docstring).split("\n\n"):
        if paragraph.startswith((" ", "\b", "%gpuenergy")):
            yield fenced(textwrap.dedent(paragraph.removeprefix("\b\n")))
        elif ARGUMENT.match(paragraph):
            _, *pieces = ARGUMENT.split(paragraph)
            names = [", ".join(map(code, one.split(", "))) for one in pieces[::2]]
            yield table("Argument", zip(names, pieces[1::2], strict=True))
        else:
            yield prose(paragraph)


def signature(name, function):
    """Return a call with the names and defaults of its arguments."""
    found = inspect.signature(function)
    plain = [one.replace(annotation=one.empty) for one in found.parameters.values()]
    plain = [one for one in plain if one.name != "self"]
    call = f"{name}{inspect.Signature(plain)}"
    return f"await {call}" if inspect.iscoroutinefunction(function) else call


def example_call(name, function):
    return fenced(textwrap.fill(signature(name, function), 80, subsequent_indent="    "))


def methods(owner):
    """Return a class's public methods, less those that are built into Python."""
    return {
        name: method
        for name, method in inspect.getmembers(owner, inspect.isroutine)
        if not name.startswith("_") and getattr(method, "__module__", "")
    }


def python_page():
    public = {name: getattr(gpuenergy_magic, name) for name in gpuenergy_magic.__all__}
    classes = {name: one for name, one in public.items() if inspect.isclass(one)}
    shared = methods(Study)
    yield "# Python"
    yield fenced("import gpuenergy_magic as ge", "python")
    yield "See also [a result's attributes](results.md) and [the training callbacks](run-logs.md)."
    for name in sorted(public.keys() - classes, key=lambda name: (name != "measure", name)):
        yield f"## {name}"
        yield example_call(f"ge.{name}", public[name])
        yield from paragraphs(public[name].__doc__)
    for name, owner in classes.items():
        yield f"## class {name}"
        if name == "Session":  # the only class that users make themselves
            yield example_call(f"ge.{name}", owner)
        yield from paragraphs(owner.__doc__)
        rows = [
            (code(signature(key, method)), inspect.getdoc(method))
            for key, method in methods(owner).items()
            if not (key in shared and issubclass(owner, Study))
        ]
        yield table("Method", rows)
        if issubclass(owner, Study):
            yield "It also has [the methods of every study](#methods-of-every-study)."
    yield "## Methods of every study"
    rows = [(code(signature(key, one)), inspect.getdoc(one)) for key, one in shared.items()]
    yield table("Method", rows)


def command_page(title, name, group):
    root = click.Context(group, info_name=name)
    yield f"# {title}"
    yield from paragraphs(group.help)
    for command_name in group.list_commands(root):
        command = group.get_command(root, command_name)
        context = click.Context(command, parent=root, info_name=command_name)
        options = [one for one in command.params if isinstance(one, click.Option)]
        records = filter(None, (one.get_help_record(context) for one in options))
        yield f"## {context.command_path}"
        yield fenced(" ".join([context.command_path, *command.collect_usage_pieces(context)]))
        yield from paragraphs(command.help)
        yield table("Option", [(code(option), meaning) for option, meaning in records])


def magic_section(name, owner, options):
    # From the source, since some magics append their parser's help to __doc__.
    source = ast.parse(textwrap.dedent(inspect.getsource(owner))).body[0]
    method = next(one for one in source.body if getattr(one, "name", "") == name.lstrip("%"))
    yield f"## {name}"
    yield from paragraphs(ast.get_docstring(method))
    yield table("Flag", [(code(option.usage), option.help) for option in options])


def argparse_options(parser):
    for action in parser._actions:
        value = [] if action.nargs == 0 else [action.metavar or action.dest.upper()]
        yield Option(" ".join([*action.option_strings, *value]), action.help)


def magics_page():
    assert {name.lstrip("%") for name in MAGICS} == {
        name for kind in GpuEnergyMagics.magics.values() for name in kind
    }, "MAGICS must list every magic."
    yield "# Magics"
    yield "`%load_ext gpuenergy_magic` gives all but the last, which needs `%load_ext slurm_hooks`."
    for name, parser in MAGICS.items():
        yield from magic_section(name, GpuEnergyMagics, parser.options.values())
    job_options = argparse_options(JobMagics.gpuenergy_job.parser)
    yield from magic_section("%gpuenergy_job", JobMagics, job_options)


def pages():
    """Return the text of each page, by its path."""
    blocks = {
        "python.md": python_page(),
        "magics.md": magics_page(),
        "options.md": command_page("Commands and options", "gpuenergy", gpuenergy_command),
        "slurm/commands.md": command_page(
            "Slurm commands", "gpuenergy-slurm", slurm_hooks.cli.main
        ),
    }
    return {
        REFERENCE / name: "\n\n".join([*filter(None, page), NOTICE]) + "\n"
        for name, page in blocks.items()
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="write nothing")
    only_check = parser.parse_args().check
    for path, text in pages().items():
        if not only_check:
            path.write_text(text, encoding="utf-8")
        elif path.read_text(encoding="utf-8") != text:
            sys.exit(f"{path} is out of date. Run `make docs-update`.")


if __name__ == "__main__":
    main()
