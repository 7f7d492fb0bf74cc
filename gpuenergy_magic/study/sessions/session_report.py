"""`SessionReport`: a session's figures, with the ways to show and save them."""

from dataclasses import dataclass

from ...render.plots import Plot
from ...render.report import Report, Row
from ..study_base import Study
from . import session_view
from .session_figures import SessionFigures


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class SessionReport(SessionFigures, Study):
    """Energy and duration are the cells' alone. `cells` are in the order that they ran."""

    _FORMAT, _TITLE = "gpuenergy-session", "GPU energy of a session"

    def methods(self) -> str:
        return session_view.methods_paragraph(self)

    def _summary(self) -> Report:
        return session_view.summary(self)

    def _plot(self) -> Plot | None:
        return session_view.plot(self)

    def _rows(self) -> list[Row]:
        return session_view.rows(self)
