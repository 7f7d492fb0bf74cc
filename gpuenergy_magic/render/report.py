"""A result as one HTML page that needs no other file, no script and no network."""

from ..analysis.result import Result
from . import methods
from .renderers import html, svg_lines
from .timeline import timeline

_STYLE = """
:root { color-scheme: light dark; font-family: system-ui, sans-serif; }
body { max-width: 900px; margin: 2rem auto; padding: 0 1rem; line-height: 1.5; }
h1 { font-size: 1.3rem; } h2 { font-size: 1rem; margin-top: 1.5rem; }
p { font-size: 13px; }
svg { max-width: 100%; height: auto; margin-top: 1rem; }
th { border-bottom: 1px solid #8888; } td { border-bottom: 1px solid #8883; }
td { font-variant-numeric: tabular-nums; }
"""


def document(title: str, body: str) -> str:
    """A whole page around a fragment of HTML."""
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{html.escape(title)}</title><style>{_STYLE}</style></head>\n"
        f"<body><h1>{html.escape(title)}</h1>\n{body}</body></html>\n"
    )


def page(result: Result) -> str:
    parts = [html.summary(result, unfolded=True)]
    if result.gpus:
        parts.append(svg_lines.draw(timeline(result), width_px=900, ink="currentColor"))
    if result.energy_j is not None:
        parts.append(f"<h2>Method</h2><p>{html.escape(methods.paragraph(result))}</p>")
    title = f"GPU energy{' (simulated)' * result.simulated}"
    return document(f"{title}: {result.label}" if result.label else title, "\n".join(parts))
