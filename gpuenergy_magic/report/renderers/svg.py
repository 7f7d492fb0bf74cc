"""Draws a plot as SVG, with real text and no script, style sheet or outside file."""

import math
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

import numpy as np

from ...arrays import Floats
from .. import plots, units
from ..names import shortened_apart
from ..plots import COLOURS, PRINT_INK, Bars, Chart, Icicle, IcicleBlock, Line, Plot, Scatter

WIDTH_PX = 680
"""Fits a window of 700 px. With less room, the picture shrinks."""
_LEFT_PX = 62  # room for the y axis's numbers and title
_RIGHT_PX = 16
_STAMP_PX = 81  # room for the word SIMULATED in the top right corner
_CHARACTER_PX = 6.8
_LONGEST_NAME = 36
_BOLD = 'font-weight="bold"'
_LOG_AXIS_RATIO = 8.0
"""A scatter plot's axis is logarithmic if its highest value is this many times its lowest."""

_Box = tuple[float, float, float, float]
"""Left, top, right and bottom, in pixels."""


def render(plot: Plot, *, width_px: int = WIDTH_PX, ink: str = PRINT_INK) -> str:
    """Return the plot on a transparent background. The default ink is dark, for a paper."""
    canvas = _Canvas(width_px, ink)
    match plot:
        case Chart():
            title, height_px = plot.description, _draw_chart(canvas, plot.with_short_names())
        case Scatter():
            title, height_px = f"{plot.y_title} against {plot.x_title}", _draw_scatter(canvas, plot)
        case Bars():
            title, height_px = plot.title, _draw_bars(canvas, plot)
        case Icicle():
            title, height_px = plot.title, _draw_icicle(canvas, plot)
    if plot.simulated:
        style = f'{_BOLD} fill="{plots.SIMULATED_COLOUR}"'
        canvas.text(width_px - _RIGHT_PX, 13, "SIMULATED", "end", style)
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width_px}" height="{height_px}" '
        f'viewBox="0 0 {width_px} {height_px}" role="img" font-size="11.5" fill="{ink}" '
        'font-family="Helvetica,Arial,sans-serif" style="max-width:100%;height:auto">'
        f"<title>{_escape(title)}</title>{''.join(canvas.elements)}</svg>"
    )


def _escape(text: str) -> str:
    return escape(units.printable(text), quote=False)


@dataclass(frozen=True)
class _Scale:
    """Maps the values along one axis to pixels."""

    low: float
    high: float
    low_px: float
    high_px: float
    logarithmic: bool = False

    def pixels(self, values: Floats) -> Floats:
        low, high = self.low, self.high
        if self.logarithmic:
            values, low, high = np.log(values), math.log(low), math.log(high)
        return self.low_px + (values - low) / (high - low or 1.0) * (self.high_px - self.low_px)

    def __call__(self, value: float) -> float:
        return round(float(self.pixels(np.array(value))), 1)

    def ticks(self, most: int) -> list[float]:
        """Return round values to mark. A linear axis gets at most `most` steps between them."""
        low, high = self.low, self.high
        if self.logarithmic:
            decades = range(math.floor(math.log10(low)), math.ceil(math.log10(high)))
            factors = (1, 2, 5) if len(decades) <= 4 else (1,)
            values = (factor * 10.0**decade for decade in decades for factor in factors)
            return [value for value in values if low <= value <= high]
        rough = (high - low) / most or 1.0
        power = 10.0 ** math.floor(math.log10(rough))
        step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough * 0.999)
        first, last = math.ceil(low / step - 1e-9), math.floor(high / step + 1e-9)
        return [step * number for number in range(first, last + 1)]


class _Canvas:
    """Collects the elements of one picture. Later elements cover earlier ones."""

    def __init__(self, width_px: int, ink: str) -> None:
        self.width_px, self.ink = width_px, ink
        self.elements: list[str] = []

    def text(
        self, x_px: float, y_px: float, content: str, anchor: str = "start", style: str = ""
    ) -> None:
        attributes = f'x="{x_px:g}" y="{y_px:g}" text-anchor="{anchor}" {style}'.rstrip()
        self.elements.append(f"<text {attributes}>{_escape(content)}</text>")

    def path(self, outline: str, style: str) -> None:
        self.elements.append(f'<path d="{outline}" {style}/>')

    def rect(
        self, x_px: float, y_px: float, width_px: float, height_px: float, fill: str, tip: str = ""
    ) -> None:
        if width_px and height_px:
            box = f'x="{x_px:.1f}" y="{y_px:.1f}" width="{width_px:.1f}" height="{height_px:.1f}"'
            end = f"><title>{_escape(tip)}</title></rect>" if tip else "/>"
            self.elements.append(f'<rect {box} fill="{fill}"{end}')

    def dot(self, x_px: float, y_px: float, *, filled: bool, tip: str = "") -> None:
        paint = f'fill="{COLOURS[2]}"' if filled else f'fill-opacity="0" stroke="{COLOURS[0]}"'
        self.elements.append(
            f'<circle cx="{x_px}" cy="{y_px}" r="4.5" stroke-width="1.5" {paint}>'
            f"<title>{_escape(tip)}</title></circle>"
        )

    def x_axis(self, x: _Scale, y_px: int, ticks: list[float], title: str) -> None:
        """Write the numbers and the title under an x axis."""
        for value in ticks:
            self.text(x(value), y_px + 17, f"{value:g}", "middle")
        self.text((x.low_px + x.high_px) / 2, y_px + 34, title, "middle")

    def y_axis(
        self, x: _Scale, y: _Scale, most_ticks: int, title: str = "", number_format: str = "g"
    ) -> None:
        """Draw a y axis's numbers and title, with a grid line across the plot at each number."""
        for value in y.ticks(most_ticks):
            style = f'stroke="{self.ink}" opacity="{0.14 if value else 0.8}"'
            self.path(f"M{x.low_px} {y(value)}H{x.high_px}", style)
            self.text(x.low_px - 6, y(value) + 4, format(value, number_format), "end")
        if title:
            self.text(-(y.low_px + y.high_px) / 2, 15, title, "middle", 'transform="rotate(-90)"')

    def note(self, sentence: str, top_px: int) -> int:
        """Write a sentence under a plot, and return the picture's height."""
        lines = textwrap.wrap(sentence, int(self.width_px / 6.4))
        for row, line in enumerate(lines):
            self.text(4, top_px + 11 + 16 * row, line)
        return top_px + 16 * len(lines)


# Each `_draw` function for a whole plot returns the picture's height in pixels.


def _draw_chart(canvas: _Canvas, chart: Chart) -> int:
    gap_px = 16
    x = _Scale(*chart.x_range, _LEFT_PX, canvas.width_px - _RIGHT_PX)
    top_px = _draw_legend(canvas, chart) + (18 if chart.titled_bands() else 4)
    bottom_px = top_px + sum(panel.height_px + gap_px for panel in chart.panels) - gap_px
    for colour, bands in chart.bands_by_colour().items():
        boxes = (
            f"M{x(b.start):g} {top_px}H{x(b.end):g}V{bottom_px}H{x(b.start):g}z" for b in bands
        )
        canvas.path("".join(boxes), f'fill="{colour}" opacity="0.1"')
    for band in chart.titled_bands():
        canvas.text(x(band.start) + 3, top_px - 5, band.name)
    for panel in chart.panels:
        y = _Scale(0, panel.axis_top, top_px + panel.height_px, top_px)
        canvas.y_axis(x, y, max(panel.height_px // 22, 3), panel.axis_title)
        for line in panel.lines:
            _draw_line(canvas, line, x, y)
        top_px += panel.height_px + gap_px
    for value in x.ticks(9):
        canvas.path(f"M{x(value)} {bottom_px}v4", f'stroke="{canvas.ink}"')
    canvas.x_axis(x, bottom_px, x.ticks(9), chart.x_title)
    height_px = canvas.note(chart.note, bottom_px + 40)
    if chart.below:
        canvas.elements.append(f'<g transform="translate(0 {height_px})">')
        height_px += _draw_chart(canvas, chart.below)
        canvas.elements.append("</g>")
    return height_px


def _draw_legend(canvas: _Canvas, chart: Chart) -> int:
    """Draw the legend at the top of the picture, and return its height."""
    strokes: dict[str, str] = {}
    for line in (line for panel in chart.panels for line in panel.lines if line.name):
        strokes.setdefault(line.name, _stroke(line))
    titled = {band.name for band in chart.titled_bands()}
    entries = list(strokes.items()) + [
        (band.name, f'stroke="{band.colour}" stroke-width="10"')
        for band in chart.legend_bands()
        if band.name not in titled
    ]
    x_px, y_px = float(_LEFT_PX), 13
    right_px = canvas.width_px - _RIGHT_PX - (_STAMP_PX if chart.simulated else 0)
    for name, stroke in entries:
        length_px = 32 + 6.6 * len(name)
        if x_px + length_px > right_px and x_px > _LEFT_PX:
            x_px, y_px = _LEFT_PX, y_px + 18
        canvas.path(f"M{x_px:g} {y_px - 4}h16", stroke)
        canvas.text(x_px + 21, y_px, name)
        x_px += length_px
    return y_px + 7 if entries or chart.simulated else 4


def _stroke(line: Line) -> str:
    width = 'stroke-width="1" stroke-dasharray="5 3"' if line.dashed else 'stroke-width="1.4"'
    return f'fill="none" stroke="{line.colour}" stroke-linejoin="round" {width}'


def _draw_line(canvas: _Canvas, line: Line, x: _Scale, y: _Scale) -> None:
    outline, area = [], []
    in_gap = True
    xs_px, ys_px = x.pixels(line.x).round(1).tolist(), y.pixels(line.y).round(1).tolist()
    for x_px, y_px in zip(xs_px, ys_px, strict=True):
        known = not math.isnan(y_px)
        if in_gap and known:
            outline.append(f"M{x_px:g} {y_px:g}")
            area.append([f"M{x_px:g} {y.low_px}V{y_px:g}"])
        elif not in_gap and (known or line.steps):
            step = f"H{x_px:g}V{y_px:g}" if known else f"H{x_px:g}"
            outline.append(step if line.steps else f"L{x_px:g} {y_px:g}")
            area[-1].append(outline[-1])
        in_gap = not known
    if line.filled and outline:
        closed = "".join(f"{''.join(piece)}V{y.low_px}z" for piece in area)
        canvas.path(closed, f'fill="{line.colour}" opacity="0.13"')
    if outline:
        canvas.path("".join(outline), _stroke(line))


def _draw_scatter(canvas: _Canvas, scatter: Scatter) -> int:
    left_px, top_px, right_px, bottom_px = 70, 28, canvas.width_px - 20, 328
    dots, ink = scatter.dots, f'stroke="{canvas.ink}"'
    x = _fitted_scale([(dot.x, dot.x_half) for dot in dots], left_px, right_px)
    y = _fitted_scale([(dot.y, dot.y_half) for dot in dots], bottom_px, top_px)
    grid = "".join(f"M{x(value)} {top_px}V{bottom_px}" for value in x.ticks(8))
    canvas.path(grid, f'{ink} opacity="0.14"')
    canvas.path(f"M{left_px} {top_px}V{bottom_px}H{right_px}", f'{ink} fill="none"')
    canvas.x_axis(x, bottom_px, x.ticks(8), scatter.x_title)
    canvas.y_axis(x, y, 8, scatter.y_title)
    best = sorted((dot for dot in dots if dot.best), key=lambda dot: dot.x)
    front = " ".join(f"{x(dot.x)},{y(dot.y)}" for dot in best)
    dashes = f'fill="none" stroke="{COLOURS[2]}" stroke-dasharray="4 3"'
    canvas.elements.append(f'<polyline points="{front}" {dashes}/>')
    canvas.dot(left_px + 5, 10, filled=True)
    canvas.text(left_px + 15, 14, scatter.best_name)

    room = (left_px, 20, canvas.width_px, bottom_px)
    taken = [(x(dot.x) - 5, y(dot.y) - 5, x(dot.x) + 5, y(dot.y) + 5) for dot in dots]
    short = shortened_apart((dot.name for dot in dots), _LONGEST_NAME)
    for dot in sorted(dots, key=lambda dot: not dot.best):  # the best dots get their names first
        x_px, y_px = x(dot.x), y(dot.y)
        x_interval = f"M{x(max(dot.x - dot.x_half, x.low))} {y_px}H{x(dot.x + dot.x_half)}"
        y_interval = f"M{x_px} {y(max(dot.y - dot.y_half, y.low))}V{y(dot.y + dot.y_half)}"
        canvas.path(x_interval + y_interval, ink)
        canvas.dot(x_px, y_px, filled=dot.best, tip=dot.name)
        _name_dot(canvas, short[dot.name], x_px, y_px, room, taken)
    return canvas.note(scatter.note, bottom_px + 42)


def _fitted_scale(values: list[tuple[float, float]], low_px: int, high_px: int) -> _Scale:
    """Return a scale that holds some pairs of a value and its interval's half-width."""
    low = min(max(value - half, value / 2) for value, half in values)
    high = max(value + half for value, half in values)
    if high >= _LOG_AXIS_RATIO * low:
        factor = (high / low) ** 0.08
        return _Scale(low / factor, high * factor, low_px, high_px, logarithmic=True)
    margin = max(0.1 * (high - low), 0.01 * high)
    return _Scale(max(low - margin, 0.0), high + margin, low_px, high_px)


def _name_dot(
    canvas: _Canvas, name: str, x_px: float, y_px: float, room: _Box, taken: list[_Box]
) -> None:
    """Write a name at the first free place beside its dot, or nowhere if no place is free."""
    width_px = _CHARACTER_PX * len(name)
    for shift_px in (-6, 8, 0, -18, 20, -30, 32):
        for left in (x_px + 8, x_px - 8 - width_px):
            top, right, bottom = y_px + shift_px - 6, left + width_px, y_px + shift_px + 6
            inside = left > room[0] and top > room[1] and right < room[2] and bottom < room[3]
            if inside and not any(_overlap((left, top, right, bottom), box) for box in taken):
                taken.append((left, top, right, bottom))
                end_px, anchor = (left, "start") if left > x_px else (right, "end")
                canvas.text(end_px, bottom - 2, name, anchor)
                return


def _overlap(one: _Box, other: _Box) -> bool:
    return one[0] < other[2] and other[0] < one[2] and one[1] < other[3] and other[1] < one[3]


def _draw_bars(canvas: _Canvas, plot: Bars) -> int:
    canvas.text(0, 13, plot.title, style=_BOLD)
    if plot.part_name:
        key_px = canvas.width_px - 170 - (_STAMP_PX if plot.simulated else 0)
        canvas.rect(key_px, 3, 12, 12, COLOURS[1])
        canvas.text(key_px + 18, 13, plot.part_name)
    longest = max(bar.length for bar in plot.bars) or 1.0
    return (_draw_upright_bars if plot.upright else _draw_bar_rows)(canvas, plot, longest)


def _draw_bar_rows(canvas: _Canvas, plot: Bars, longest: float) -> int:
    short = shortened_apart((bar.name for bar in plot.bars), _LONGEST_NAME)
    captions = units.in_one_unit([bar.caption for bar in plot.bars])
    left_px = round(12 + _CHARACTER_PX * max(map(len, short.values())))
    right_px = canvas.width_px - 12 - _CHARACTER_PX * max(map(len, captions))
    x = _Scale(0, longest, left_px, right_px)
    for row, (bar, caption) in enumerate(zip(plot.bars, captions, strict=True)):
        y_px, split_px, end_px = 24 + 20 * row, x(max(bar.length - bar.part, 0)), x(bar.length)
        canvas.text(0, y_px + 11, short[bar.name])
        canvas.rect(left_px, y_px, split_px - left_px, 14, COLOURS[0])
        canvas.rect(split_px, y_px, end_px - split_px, 14, COLOURS[1])
        canvas.text(end_px + 5, y_px + 11, caption)
    return 28 + 20 * len(plot.bars)


def _draw_upright_bars(canvas: _Canvas, plot: Bars, longest: float) -> int:
    base_px = 182
    x = _Scale(0, len(plot.bars), _LEFT_PX, canvas.width_px - 36)
    y = _Scale(0, longest, base_px, 32)
    canvas.y_axis(x, y, 5, number_format=",.10g")
    width_px = 0.8 * (x.high_px - x.low_px) / len(plot.bars)
    bars_per_name = math.ceil(len(plot.bars) / 8)
    for place, bar in enumerate(plot.bars):
        split_px, top_px = y(max(bar.length - bar.part, 0)), y(bar.length)
        canvas.rect(x(place + 0.1), split_px, width_px, base_px - split_px, COLOURS[0])
        canvas.rect(x(place + 0.1), top_px, width_px, split_px - top_px, COLOURS[1])
        if place % bars_per_name == 0:
            canvas.text(x(place + 0.5), base_px + 16, bar.name, "middle")
    return base_px + 24


def _draw_icicle(canvas: _Canvas, plot: Icicle) -> int:
    top_px, bottom_px, line_px = 22, 462, 13
    range_w = plot.power_range_w()
    columns = min(len(list(plot.levels())), 4)
    column_px = canvas.width_px / columns
    characters = int((column_px - 8) / 5.6)

    def draw_stack(blocks: Sequence[IcicleBlock], column: int, y_px: float) -> None:
        short = shortened_apart((block.name for block in blocks), int(0.85 * characters))
        x_px = column * column_px
        for block in blocks:
            height_px = block.size * ((bottom_px - top_px) / plot.size)
            if height_px >= 0.2:
                fill = plots.power_colour(block.power_w, range_w)
                tip = f"{block.name}: {block.caption}. {block.detail}"
                canvas.rect(x_px, y_px, column_px - 1, height_px - min(1, height_px / 3), fill, tip)
                lines = [(short[block.name], _BOLD), (block.caption, 'font-size="10"')]
                for row, (line, style) in enumerate(lines[: int(height_px // line_px)], 1):
                    place = round(x_px + 4, 1), round(y_px + row * line_px - 2.5, 1)
                    shown = units.shortened(line, characters)
                    canvas.text(*place, shown, style=f'fill="{PRINT_INK}" {style}')
                if column + 1 < columns:
                    draw_stack(block.inside, column + 1, y_px)
            y_px += height_px

    canvas.text(0, 13, plot.title, style=_BOLD)
    draw_stack(plot.blocks, 0, top_px)
    low, high = (units.quantity(power_w, "W") for power_w in range_w)
    canvas.text(244, bottom_px + 18, f"Height is energy. Mean power: {low}", "end")
    for step, power_w in enumerate(np.linspace(*range_w, 12)):
        canvas.rect(250 + 10 * step, bottom_px + 8, 10, 12, plots.power_colour(power_w, range_w))
    canvas.text(376, bottom_px + 18, high)
    return bottom_px + 26
