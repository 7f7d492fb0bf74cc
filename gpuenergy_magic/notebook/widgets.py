"""The live plot's widgets. A busy kernel answers no message, so they never wait for one."""

import gzip
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import anywidget
import traitlets


class PlotWidget(anywidget.AnyWidget):
    _esm = Path(__file__).with_name("plot.js").read_text(encoding="utf-8")

    frame = traitlets.Unicode().tag(sync=True)
    """JSON with all that is shown, so that a frame that is missed leaves no trace."""
    stoppable = traitlets.Bool().tag(sync=True)

    def on_stop(self, callback: Callable[[], None]) -> None:
        self.on_msg(lambda *_message: callback())

    def discard(self) -> None:
        self.layout.close()
        self.close()


class _Loader(anywidget.AnyWidget):
    """A hidden widget that gives each page plotly.js once, from the installed plotly."""

    _esm = Path(__file__).with_name("loader.js").read_text(encoding="utf-8")

    script = traitlets.Bytes().tag(sync=True)

    def answer(self, _widget: object, message: str, _buffers: object) -> None:
        # Emptied once it has arrived, or a notebook that saves widgets would grow by 2 MB.
        self.script = _zipped_plotly() if message == "missing" else b""


@cache
def _zipped_plotly() -> bytes:
    spec = find_spec("plotly")
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError("No module named 'plotly'")
    script = Path(spec.origin).with_name("package_data") / "plotly.min.js"
    return gzip.compress(script.read_bytes(), compresslevel=1)


@cache
def _loader() -> _Loader:
    loader = _Loader(script=_zipped_plotly())
    loader.on_msg(loader.answer)
    return loader


def new_plot(*, stoppable: bool) -> PlotWidget:
    if _loader().comm is None:  # closed by Widget.close_all()
        _loader.cache_clear()
        _loader()
    return PlotWidget(stoppable=stoppable)
