"""A live plot in a cell's output."""

import sys
import uuid
from collections.abc import Callable
from typing import Any

from IPython.core.interactiveshell import InteractiveShell

from ..recording.window import Window
from ..render import units
from . import cell_output
from .relay import MAX_LABELS, FrameRequest, Relay, Subject


class LivePlot:
    """A widget that is displayed when made. If widgets do not work here, it only says so."""

    def __init__(self, shell: InteractiveShell, on_stop: Callable[[], None] | None = None) -> None:
        self._shell, self._display_id = shell, uuid.uuid4().hex
        self._relay: Relay | None = None
        self._widget = None
        try:
            from . import widgets

            self._widget = widgets.new_plot(stoppable=on_stop is not None)
        except (ImportError, OSError) as error:
            cell_output.complain(f"there is no live plot. {error}")
            return
        if on_stop is not None:
            self._widget.on_stop(on_stop)
        view = {"version_major": 2, "version_minor": 1, "model_id": self._widget.model_id}
        self._publish({"application/vnd.jupyter.widget-view+json": view, "text/plain": ""})
        sys.stdout.flush()  # the messages leave now, even if the cell then holds the GIL

    def follow(self, window: Window, *, raw: bool) -> None:
        """Plot a window. Call it before that starts, so that setting up is not measured."""
        sent, introduced = 0, False

        def ask() -> FrameRequest | None:
            nonlocal sent, introduced
            subject = None
            if not introduced:
                if (address := window.address) is None:
                    return None
                subject = Subject(address=address, label=units.printable(window.label), raw=raw)
                introduced = True
            news, sent = window.marks.after(sent, MAX_LABELS)
            return FrameRequest(
                subject, [(time_s, units.shortened(text, 80)) for time_s, text in news]
            )

        self.run(ask)

    def run(self, ask: Callable[[], FrameRequest | None]) -> None:
        if (widget := self._widget) is not None:
            self._relay = Relay(ask, lambda frame: widget.set_trait("frame", frame))

    def freeze(self) -> None:
        if self._relay is not None:
            self._relay.stop()

    def close(self, notice: str = "") -> None:
        """Replace the widget by a line of text, since a notebook opened later could not show it."""
        self.freeze()
        widget, self._widget = self._widget, None
        if widget is not None:
            self._publish({"text/plain": notice}, update=True)
            widget.discard()

    def _publish(self, data: dict[str, Any], update: bool = False) -> None:
        transient = {"display_id": self._display_id}
        self._shell.display_pub.publish(data, transient=transient, update=update)
