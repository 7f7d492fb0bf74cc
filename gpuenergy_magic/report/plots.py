"""The plots of the report model, as data. SVG draws them all; plotly draws charts and icicles."""

import colorsys
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import NamedTuple

import numpy as np

from ..arrays import Floats
from .names import shortened_apart

# Mid tones, which stand out from both white and near-black.
COLOURS = (
    *("#2f80ed", "#e8790c", "#1fa971", "#b05ce0", "#e0508c", "#14a8c2", "#b39a12", "#a0705a"),
    *("#7ab317", "#5f5fd3", "#c2410c", "#0f8078", "#d81bc4", "#7fa6d9", "#5c7f1f", "#d9958f"),
)
NEUTRAL_INK = "#7d838c"
PRINT_INK = "#24292f"
LIMIT_COLOUR = "#e5484d"
SIMULATED_COLOUR = "#c98500"
# An icicle's blocks, from low to high power. All are light, because dark text is written on them.
POWER_COLOURS = ("#a9cdf5", "#f7ecc4", "#f59a62")
NO_POWER_COLOUR = "#d5d8dc"
_LONGEST_LINE_NAME = 36
_LONGEST_BAND_NAME = 24
_CHARACTER_SHARE = 0.011
"""One character of a band's name takes this share of the plot's width."""
_NOTABLE_SHARE = 0.005
"""A block with a smaller share of an icicle does not widen the colour scale."""


@dataclass(frozen=True)
class Line:
    """One curve. NaN leaves a gap. The legend has one entry for each name that is not empty."""

    x: Floats
    y: Floats
    name: str = ""
    colour: str = COLOURS[0]
    dashed: bool = False
    filled: bool = False
    steps: bool = True
    """Each value holds until the next."""
    subject: str = ""
    """The GPU that the line belongs to, if `name` does not say. Shown under the pointer."""


@dataclass(frozen=True)
class Panel:
    """Lines that share a y axis, which starts at zero."""

    title: str
    unit: str
    lines: Sequence[Line]
    height_px: int = 170
    top: float | None = None

    @property
    def axis_title(self) -> str:
        return f"{self.title} ({self.unit})" if self.unit else self.title

    @property
    def axis_top(self) -> float:
        """The top of the y axis: a little above `top`, or else above the highest value."""
        highest = max((np.fmax.reduce(line.y, initial=0.0) for line in self.lines), default=0.0)
        return 1.08 * (self.top or float(highest) or 1.0)


class Band(NamedTuple):
    """A shaded range of the x axis."""

    start: float
    end: float
    name: str
    colour: str


@dataclass(frozen=True)
class Chart:
    """Panels of lines over one x axis."""

    panels: Sequence[Panel]
    x_title: str
    x_range: tuple[float, float]
    bands: Sequence[Band] = ()
    simulated: bool = False
    description: str = ""
    note: str = ""
    """A sentence under the plot, which says what the plot leaves out."""
    below: "Chart | None" = None
    """A chart of one panel, with an x axis of its own, that is drawn under this one."""

    def with_short_names(self) -> "Chart":
        """Return the chart with names that fit in a legend."""
        line_names = (line.name for panel in self.panels for line in panel.lines)
        lines = shortened_apart(line_names, _LONGEST_LINE_NAME)
        bands = shortened_apart((band.name for band in self.bands), _LONGEST_BAND_NAME)
        panels = [
            replace(panel, lines=[replace(line, name=lines[line.name]) for line in panel.lines])
            for panel in self.panels
        ]
        named = [band._replace(name=bands[band.name]) for band in self.bands]
        below = self.below and self.below.with_short_names()
        return replace(self, panels=panels, bands=named, below=below)

    def titled_bands(self) -> list[Band]:
        """Return the bands that have room for their name above them."""
        character_width = _CHARACTER_SHARE * (self.x_range[1] - self.x_range[0])
        titled, last_name_end = [], -math.inf
        for band in sorted(self.bands):
            name_width = character_width * (len(band.name) + 1)
            if band.start >= last_name_end and band.end - band.start >= name_width:
                titled.append(band)
                last_name_end = band.start + name_width
        return titled

    def bands_by_colour(self) -> dict[str, list[Band]]:
        """Group the bands by colour. Drawing each group as one shape keeps a file small."""
        groups: dict[str, list[Band]] = {}
        for band in self.bands:
            groups.setdefault(band.colour, []).append(band)
        return groups

    def legend_bands(self) -> list[Band]:
        """Return one band for each name, or none if two names share a colour."""
        named = {band.name: band for band in self.bands}
        apart = len({band.colour for band in named.values()}) == len(named)
        return list(named.values()) if apart else []


class Dot(NamedTuple):
    """A point with the half-widths of its two intervals."""

    name: str
    x: float
    x_half: float
    y: float
    y_half: float
    best: bool


class Scatter(NamedTuple):
    """Dots, of which the best are filled and joined. Every x and y must be above zero."""

    dots: Sequence[Dot]
    x_title: str
    y_title: str
    best_name: str
    simulated: bool
    note: str = ""
    """A sentence under the plot, which says what the plot leaves out."""


class Bar(NamedTuple):
    name: str
    length: float
    caption: str = ""
    part: float = 0.0
    """This much of the length is drawn in a second colour, which `Bars.part_name` explains."""


class Bars(NamedTuple):
    """Bars in rows, each with its name and caption, or upright along an axis of lengths."""

    title: str
    bars: Sequence[Bar]
    simulated: bool
    part_name: str = ""
    upright: bool = False


class IcicleBlock(NamedTuple):
    """A part of a whole, with its own parts. The colour shows its power, if that is known."""

    name: str
    size: float
    power_w: float | None
    caption: str
    detail: str
    """Shown when the pointer rests on the block."""
    inside: "Sequence[IcicleBlock]" = ()


class Icicle(NamedTuple):
    """A tree of blocks, each as high as its share of the whole."""

    title: str
    blocks: Sequence[IcicleBlock]
    simulated: bool

    @property
    def size(self) -> float:
        return sum(block.size for block in self.blocks)

    def levels(self) -> Iterator[Sequence[IcicleBlock]]:
        """Yield the outermost blocks, then all the blocks directly inside those, and so on."""
        blocks = self.blocks
        while blocks:
            yield blocks
            blocks = [inner for block in blocks for inner in block.inside]

    def power_range_w(self) -> tuple[float, float]:
        """Return the powers at the two ends of the colour scale."""
        least, blocks = _NOTABLE_SHARE * self.size, chain(*self.levels())
        powers_w = [block.power_w for block in blocks if block.power_w and block.size >= least]
        return min(powers_w, default=0.0), max(powers_w, default=0.0)


Plot = Chart | Scatter | Bars | Icicle


def nth_colour(number: int) -> str:
    """Return a different colour for each number. Past `COLOURS`, hues go by the golden angle."""
    if number < len(COLOURS):
        return COLOURS[number]
    channels = colorsys.hls_to_rgb(number * 0.381966 % 1, 0.4 + 0.08 * (number % 3), 0.5)
    return "#" + bytes(round(255 * channel) for channel in channels).hex()


def gpu_colours(numbers: Sequence[int | None]) -> list[str]:
    """Return a colour for each GPU: by its number, or by its place unless each has its own."""
    known = [number for number in numbers if number is not None]
    return list(map(nth_colour, known if len(set(known)) == len(numbers) else range(len(numbers))))


def power_colour(power_w: float | None, range_w: tuple[float, float]) -> str:
    """Return the colour of an icicle's block."""
    if power_w is None:
        return NO_POWER_COLOUR
    stops_w = np.linspace(*range_w, len(POWER_COLOURS))
    channels = zip(*(bytes.fromhex(stop[1:]) for stop in POWER_COLOURS), strict=True)
    return "#" + bytes(round(np.interp(power_w, stops_w, values)) for values in channels).hex()
