"""A live plot in a cell's output."""

import sys
import uuid
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from IPython.core.interactiveshell import InteractiveShell

from ..engine.recording import Recording
from ..views import units
from . import output
from .relay import MAX_LABELS, Relay, Request, Subject


def subject_of(recording: Recording, key: int, start_s: float) -> Subject:
    assert recording.sampler is not None
    return Subject(
        directory=recording.sampler.index.directory,
        simulate=recording.sampler.simulate,
        key=key,
        start_s=start_s,
        boards=recording.boards,
        profiles=recording.profiles,
        choice=recording.choice,
        label=units.printable(recording.label),
    )


class LivePlot:
    """Displayed when made. If widgets do not work here, it says so and does nothing more."""

    def __init__(self, shell: InteractiveShell, on_stop: Callable[[], None] | None = None) -> None:
        self._shell, self._display_id = shell, uuid.uuid4().hex
        self._relay: Relay | None = None
        self._widget = None
        try:
            from . import widgets

            self._widget = widgets.new_plot(stoppable=on_stop is not None)
        except (ImportError, OSError) as error:
            output.complain(f"there is no live plot. {error}")
            return
        if on_stop is not None:
            self._widget.on_stop(on_stop)
        view = {"version_major": 2, "version_minor": 1, "model_id": self._widget.model_id}
        self._publish({"application/vnd.jupyter.widget-view+json": view, "text/plain": ""})
        sys.stdout.flush()  # the messages leave now, even if the cell then holds the GIL

    def follow(self, recording: Recording, *, raw: bool) -> None:
        """Call it before the recording starts, so that setting up is not measured."""
        labels, sent, introduced = recording.labels, 0, False

        def ask() -> Request | None:
            nonlocal sent, introduced
            subject = None
            if not introduced:
                if recording.key < 0 or recording.start_s is None or recording.end_s is not None:
                    return None
                subject = replace(subject_of(recording, recording.key, recording.start_s), raw=raw)
                introduced = True
            count = len(labels)
            news, sent = labels[max(sent, count - MAX_LABELS) : count], count
            marks = [(time_s, units.shortened(text, 80)) for time_s, text in news]
            return Request(subject, marks)

        self.run(ask)

    def run(self, ask: Callable[[], Request | None]) -> None:
        if (widget := self._widget) is not None:
            self._relay = Relay(ask, lambda frame: widget.set_trait("frame", frame))

    def freeze(self) -> None:
        if self._relay is not None:
            self._relay.stop()

    def close(self, notice: str = "") -> None:
        """Leave no widget behind: a notebook opened later could not show it."""
        self.freeze()
        widget, self._widget = self._widget, None
        if widget is not None:
            self._publish({"text/plain": notice}, update=True)
            widget.discard()

    def _publish(self, data: dict[str, Any], update: bool = False) -> None:
        transient = {"display_id": self._display_id}
        self._shell.display_pub.publish(data, transient=transient, update=update)
