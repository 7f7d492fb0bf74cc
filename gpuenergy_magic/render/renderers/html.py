"""A result as a fragment of HTML. It takes its colours from the page, light or dark."""

import html
from collections.abc import Sequence

from ...analysis.result import GpuResult, Result
from .. import phase_table, result_view, units

_BADGE = (
    '<span style="background-color:#f5b83d;color:#2b2100;border-radius:4px;padding:2px 6px;'
    'font-size:11px;font-weight:700;margin-right:8px">SIMULATED</span> '
)
WARNING_STYLE = "border-left:3px solid #e8890c;padding-left:8px;margin:4px 0"
_CELL = "padding:3px 10px;white-space:nowrap;text-align:"
_IDLE_SEEN = {
    "before": "just before the start",
    "during": "during the measurement",
    "after": "just after the end",
    "earlier": "in an earlier measurement",
}


def escape(text: str) -> str:
    return html.escape(units.printable(text))


def banner(lead: str, context: list[str], *, simulated: bool, label: str = "") -> str:
    """A figure in large type, with short phrases under it."""
    name = f'<span style="opacity:0.7">{escape(label)}:</span> ' if label else ""
    return (
        f'<div>{_BADGE if simulated else ""}<span style="font-size:17px">{name}'
        f"<b>{escape(lead)}</b></span></div>"
        f'<div style="opacity:0.75">{escape(" · ".join(context))}</div>'
    )


def block(content: str) -> str:
    """The classes keep MathJax from reading two prices as a formula."""
    return (
        '<div class="gpuenergy tex2jax_ignore mathjax_ignore" '
        f'style="font-size:13px;line-height:1.6">{content}</div>'
    )


def summary(result: Result, *, unfolded: bool = False) -> str:
    lead, context = result_view.lead(result), result_view.context(result)
    parts = [banner(lead, context, simulated=result.simulated, label=result.label)]
    parts += [f"<div>{escape(note)}</div>" for note in result_view.notes(result)]
    parts += [
        f'<div style="{WARNING_STYLE}">{escape(warning)}</div>' for warning in result.warnings
    ]
    if result.phases:
        parts.append(table(phase_table.table(result, 200 if unfolded else phase_table.MAX_ROWS)))
    if result.gpus:
        parts.append(
            f'<details{" open" * unfolded}><summary style="cursor:pointer;opacity:0.75">Details'
            f"</summary>{table(result_view.gpu_table(result))}{_facts(result)}</details>"
        )
    return block("".join(parts))


def table(content: result_view.Table) -> str:
    def row(tag: str, cells: Sequence[str]) -> str:
        inner = "".join(
            f'<{tag} style="{_CELL}{"right" if place else "left"}">'
            f"{escape(units.shortened(cell, 80))}</{tag}>"
            for place, cell in enumerate(cells)
        )
        return f"<tr>{inner}</tr>"

    body = "".join(row("td", cells) for cells in content.rows)
    return (
        '<table style="margin:6px 0;font-size:12px;border-collapse:collapse">'
        f"<thead>{row('th', content.header)}</thead><tbody>{body}</tbody></table>"
    )


def _facts(result: Result) -> str:
    facts = [result_view.INTERVAL_NOTE] if result.uncertainty_j else []
    if result.uncorrected_energy_j is not None:
        uncorrected = units.energy(result.uncorrected_energy_j, complete=result.complete)
        facts.append(f"Without the correction for the sensor: {uncorrected}.")
    alike: dict[str, list[str]] = {}
    for gpu in result.gpus:
        name = gpu.uuid if len(result.gpus) == 1 else result_view.gpu_name(gpu)
        alike.setdefault("; ".join([gpu.name, *_gpu_facts(gpu)]), []).append(name)
    facts += [f"{', '.join(names)}: {shared}." for shared, names in alike.items()]
    origin = {"Started": result.started_at, "host": result.host, "driver": result.driver_version}
    if known := [f"{name} {value}" for name, value in origin.items() if value]:
        facts.append(", ".join(known) + ".")
    lines = "".join(f"<div>{escape(fact)}</div>" for fact in facts)
    return f'<div style="font-size:12px;opacity:0.75">{lines}</div>'


def _gpu_facts(gpu: GpuResult) -> list[str]:
    facts = []
    if gpu.profile:
        facts.append(
            f'{gpu.source} readings, profile "{gpu.profile.name}" ({gpu.profile.provenance})'
        )
    if idle := gpu.idle:
        clock = f" at {units.quantity(idle.sm_clock_mhz, 'MHz')}" if idle.sm_clock_mhz else ""
        facts.append(f"idle {idle.power_w:.0f} W{clock}, seen {_IDLE_SEEN[idle.seen]}")
    if gpu.counter:
        facts.append(f"the energy counter {'agrees' if gpu.counter.agrees else 'disagrees'}")
    if gpu.peak_memory_mib is not None:
        facts.append(f"up to {gpu.peak_memory_mib:,.0f} MiB in use")
    return facts
