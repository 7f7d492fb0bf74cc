"""When the windows just before and after each one began and ended. Power may jump there too."""

from collections import deque

_NEIGHBOURS = 6
"""On each side. The fit cannot tell more than this apart within a slow sensor's reach."""

_edges_s: deque[float] = deque(maxlen=2 * _NEIGHBOURS)
_listeners: deque[list[float]] = deque(maxlen=_NEIGHBOURS + 1)


def begin(start_s: float) -> list[float]:
    """Note a window's start. The list holds its neighbours' edges and its own, and grows."""
    _listeners.append(edges_s := list(_edges_s))
    note_edge(start_s)
    return edges_s


def note_edge(time_s: float) -> None:
    """Tell the latest windows of a start or an end."""
    _edges_s.append(time_s)
    for edges_s in tuple(_listeners):
        edges_s.append(time_s)
