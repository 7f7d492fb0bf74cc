"""The starts and ends of recordings that were near each other in time."""

from collections import deque

Edge = tuple[float, bool]
"""A time, and True if a recording began then or False if one ended. Power may jump there."""

_NEIGHBOURS = 6
"""Recordings to remember on each side. The fit cannot tell more apart on a slow sensor."""

_edges: deque[Edge] = deque(maxlen=2 * _NEIGHBOURS)
_listeners: deque[list[Edge]] = deque(maxlen=_NEIGHBOURS + 1)


def note_start(time_s: float) -> list[Edge]:
    """Note a start, and return the edges near it. Later starts and ends are added to the list."""
    edges = list(_edges)
    _add_edge((time_s, True))
    _listeners.append(edges)
    return edges


def note_end(time_s: float) -> None:
    _add_edge((time_s, False))


def _add_edge(edge: Edge) -> None:
    _edges.append(edge)
    for edges in tuple(_listeners):
        edges.append(edge)
