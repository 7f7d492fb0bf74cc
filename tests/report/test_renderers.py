"""The renderers, on reports and plots that no front end made."""

import re
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest

from gpuenergy_magic.report import units
from gpuenergy_magic.report.model import REMARKS, Details, Report, Rows, Table
from gpuenergy_magic.report.plots import Bar, Bars, Chart, Dot, Line, Panel, Scatter
from gpuenergy_magic.report.renderers import csv, html, plotly, svg, text
from tests.report.made_up import HOSTILE


def table(name):
    return Table(["Name", "Energy"], [[name, "1 J"]])


REPORT = Report(
    title="Title",
    label="label",
    simulated=False,
    lead="lead",
    context=["one", "", "two"],
    lead_table=table("first"),
    notes=["", "note"],
    warnings=["beware"],
    tables=[table("second")],
    details=Details(table("folded"), ["fact"]),
    footnotes=["footnote"],
    plots=[Bars("plot", [Bar("a", 1.0)], simulated=False)],
    methods="methods",
)


def plots(name, simulated):
    line = Line(np.arange(2.0), np.ones(2), name)
    bars = Bars(name, [Bar(name, 2.0, name, part=1.0), Bar(name, 0.0)], simulated, name)
    return [
        Chart([Panel(name, name, [line])], name, (0, 1), simulated=simulated, description=name),
        Scatter([Dot(name, 1.0, 0.1, 1.0, 0.1, best=True)], name, name, name, simulated),
        bars,
        bars._replace(upright=True),
    ]


def test_text_leaves_out_empty_sentences_and_details():
    assert text.render(REPORT).splitlines() == [
        "label: lead · one · two",
        "  Name   Energy",
        "  first     1 J",
        "note",
        "  Name    Energy",
        "  second     1 J",
        "Warning: beware",
        "footnote",
    ]


def test_a_listing_sets_its_table_apart_and_after_its_plots():
    listing = replace(REPORT, listing=True, lead_table=None)
    assert text.render(listing).startswith("Title: lead\none · two\nnote\n\nName    Energy\n")
    for view in (html.page, html.fragment):
        assert view(listing).index("<svg") < view(listing).index("<table")
    assert html.page(REPORT).index("<svg") > html.page(REPORT).rindex("<table")
    assert "<svg" not in html.fragment(REPORT)


def test_columns_line_up_under_wide_combining_and_control_characters():
    rows = [["物理", "1", "x"], ["e\u0301", "22", ""], ["\t", "3", "y z"]]
    assert text.table_lines(Table(["abcde", "J", ""], rows, remarks=True)) == [
        "abcde   J",
        "物理    1  x",
        "e\u0301      22",
        "\\t      3  y z",
    ]


def test_a_column_has_one_unit():
    rows = [
        ["a", units.energy(5577, 4), units.duration(0.152)],
        ["b", units.energy(24680, 40, complete=False), units.duration(35.2)],
        ["c", units.energy(None), units.duration(150)],
    ]
    assert Table(["", "Energy", "Time"], rows).shown_rows() == [
        ("a", "5.577 ± 0.004 kJ", "0.152 s"),
        ("b", "at least 24.68 ± 0.04 kJ", "35.2 s"),
        ("c", "unknown", "2 min 30 s"),
    ]


def test_every_view_keeps_long_names_apart():
    names = [f"/data/{'checkpoints/' * 12}{end}/{'weights/' * 9}" for end in ("early", "late")]
    report = replace(REPORT, tables=[Table(["Name"], [[name] for name in names])])
    lines = [Line(np.arange(2.0), np.ones(2), name) for name in names]
    chart = Chart([Panel("", "", lines)], "", (0, 1))
    dots = [Dot(name, n, 0.1, n, 0.1, best=True) for n, name in enumerate(names, 1)]
    drawn = [chart, Scatter(dots, "", "", "", False), Bars("", [Bar(n, 1) for n in names], False)]
    views = [re.sub("<title>.*?</title>|<.*?>", " ", svg.render(plot)) for plot in drawn]
    views += [text.render(report), re.sub("<.*?>", " ", html.fragment(report))]
    views.append(" ".join(trace["name"] for trace in plotly.figure_dict(chart)["data"]))
    for view in views:
        assert (view.count("early"), view.count("late"), names[0] in view) == (1, 1, False)
    assert f'title="{names[0]}"' in html.fragment(report)


def test_a_crowded_table_puts_its_lesser_names_and_remarks_under_their_row():
    def shown(*jobs):
        names = ["Job", "Node", "User", "Account"]
        rows = [[*job, "u" * 16, "a" * 16, *["123456789.123 kWh"] * 4, "running"] for job in jobs]
        return html.render_table(Table([*names, *"wxyz", ""], rows, 4, remarks=True))

    apart, together = shown(["1", "n1"], ["2", "n1"]), shown(["1", "n1"], ["1", "n2"])
    assert re.findall(">(\\w*)</th>", apart) == ["Job", *"wxyz"]
    assert f">Node n1 · User {'u' * 16} · Account {'a' * 16} · running<" in apart
    assert re.findall(">(\\w*)</th>", together) == ["Node", *"wxyz"]


def test_html_bounds_a_table_and_says_so():
    shown = html.fragment(replace(REPORT, tables=[Table(["Name"], [["row"]] * 2003)]))
    assert (shown.count(">row<"), "3 more rows" in shown) == (2000, True)


@pytest.mark.parametrize("view", [text.render, html.fragment, html.page])
@pytest.mark.parametrize("listing", [False, True])
def test_every_part_of_a_report_stays_text(view, listing):
    odd = Table([HOSTILE] * 2, [[HOSTILE] * 2])
    report = Report(
        **dict.fromkeys(("title", "label", "lead", "methods"), HOSTILE),
        **{name: [HOSTILE] for name in ("context", "notes", "warnings", "footnotes")},
        simulated=True,
        lead_table=odd,
        tables=[odd],
        details=Details(odd, [HOSTILE]),
        plots=plots(HOSTILE, simulated=True),
        listing=listing,
    )
    assert b"\x1b" not in view(report).encode()
    assert view is text.render or "<script" not in view(report)
    assert "SIMULATED" in view(report)


@pytest.mark.parametrize("simulated", [False, True])
def test_every_plot_is_well_formed_and_says_if_it_is_simulated(simulated):
    for plot in plots(HOSTILE, simulated):
        root = ElementTree.fromstring(svg.render(plot, width_px=700))
        assert (root.get("width"), "SIMULATED" in root.itertext()) == ("700", simulated)


def test_csv_has_no_zero_for_unknown_and_no_formula():
    rows = Rows(["=a", *"bcdef"], [[None, float("nan"), False, 0, 1 / 3, "-1"]], ".3g")
    assert list(csv.render(rows)) == ["'=a,b,c,d,e,f\r\n", ",,false,0,0.333,'-1\r\n"]


def test_a_table_of_named_cells_leaves_out_the_columns_that_no_row_has():
    rows = [
        {"Attempt": None, "Job": "7", "Name": "", "Energy": "1 J", "Peak": None, REMARKS: ""},
        {"Job": "8", "Energy": "2 J", "Peak": "3 W"},
    ]
    cells = [["7", "", "1 J", ""], ["8", "", "2 J", "3 W"]]
    assert Table.of(rows, "Energy") == Table(["Job", "Name", "Energy", "Peak"], cells, 2)
    remarked = Table.of([{"Job": "7", REMARKS: "late"}, {"Job": "8", "Energy": "2 J"}])
    cells = [["7", "", "late"], ["8", "2 J", ""]]
    assert remarked == Table(["Job", "Energy", ""], cells, remarks=True)


def test_a_table_with_no_rows_is_not_shown():
    empty = Table.of([], "Energy")
    report = Report(simulated=False, lead="Nothing", lead_table=empty, tables=[empty])
    assert text.render(report) == "Nothing"
    assert "<table" not in html.fragment(report)
