"""When the windows just before and after each one began and ended. Power may jump there too."""

from collections import deque

Edge = tuple[float, bool]
"""A time, and whether a window began then or ended."""

_NEIGHBOURS = 6
"""On each side. The fit cannot tell more than this apart within a slow sensor's reach."""

_edges: deque[Edge] = deque(maxlen=2 * _NEIGHBOURS)
_listeners: deque[list[Edge]] = deque(maxlen=_NEIGHBOURS + 1)


def note_start(time_s: float) -> list[Edge]:
    """Return a new window's list of its neighbours' edges, which later windows add to."""
    edges = list(_edges)
    _tell((time_s, True))
    _listeners.append(edges)
    return edges


def note_end(time_s: float) -> None:
    _tell((time_s, False))


def _tell(edge: Edge) -> None:
    _edges.append(edge)
    for edges in tuple(_listeners):
        edges.append(edge)
