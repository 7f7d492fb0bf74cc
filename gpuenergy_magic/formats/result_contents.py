"""What a measurement puts into each format."""

from dataclasses import replace

from ..report import methods, result_view
from ..report.model import Report
from ..report.timeline import timeline
from ..results.result import Result
from . import chrome_trace, measurement_json
from .requests_file import request_rows
from .saving import Contents
from .series_csv import series_rows


def result_contents(result: Result) -> Contents:
    def page() -> Report:
        report = methods.for_paper(result_view.summary(result, in_full=True), result)
        return replace(report, plots=[timeline(result)] if result.gpus else [])

    return Contents(
        json=lambda: [measurement_json.encode(result)],
        rows=lambda: request_rows(result) if result.requests else series_rows(result),
        page=page,
        plot=lambda: timeline(result),
        trace=lambda: chrome_trace.alone(result),
    )
