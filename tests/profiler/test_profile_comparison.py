"""Comparing two profiles, which needs no PyTorch."""

import csv
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pytest
from click.testing import CliRunner

import gpuenergy_magic as ge
from gpuenergy_magic.cli.compare import command
from gpuenergy_magic.profiler.costs import ModuleCost, Part, add_costs
from gpuenergy_magic.profiler.profile import whole_step
from tests.notebook.shells import running_shell

AWKWARD = "=<script>&$\x1b"


@pytest.fixture
def made(repeated):
    """A profile with these energies, by operator and module, and with 10 J of idle time."""

    def make(energies_j, **more):
        cost = {"uncertainty_j": 0.1, "duration_s": 0.1, "mean_power_w": None, "calls": 1}
        about = {"estimated_j": 0.0, "inputs": "", "stage": "forward", "reason": ""}
        parts = [
            Part(operator=operator, module=module, energy_j=energy_j, **cost, **about)
            for (operator, module), energy_j in energies_j.items()
        ]
        own = add_costs(parts[:1])
        modules = [
            ModuleCost(name=name, kind="Layer", forward=own, backward=own, **vars(own))
            for name in {part.module for part in parts} - {None}
        ]
        step_j = sum(energies_j.values()) + 10
        whole = whole_step(repeated(step_j, step_j, **more))
        return replace(whole, parts=parts, modules=modules, idle_j=10.0)

    return make


@pytest.fixture
def pair(made):
    before = {("mm", "fc"): 100, ("gelu", "act"): 30, ("norm", "fc"): 50, ("add", "fc"): 9}
    after = {("mm", "fc"): 60, (AWKWARD, "new"): 20, ("norm", "fc"): 51, ("add", "fc"): 19}
    return made(before), made(after)


def changes(rows):
    return [(row.name, round(row.difference_j, 6), row.verdict) for row in rows]


def test_operators_and_modules_are_ranked_by_their_change(pair):
    found = ge.compare(before=pair[0], after=pair[1])
    assert changes(found.operators) == [
        ("mm", -40, "less"),
        ("gelu", -30, "vanished"),
        (AWKWARD, 20, "appeared"),
        ("add", 10, "more"),
        ("norm", 1, "within_noise"),
    ]
    assert changes(found.modules) == [
        ("act", -30, "vanished"),
        ("fc", -29, "less"),
        ("new", 20, "appeared"),
    ]
    assert (found["after"].verdict, found.step.difference_j) == ("less", pytest.approx(-39))
    assert "Vanished, with 30.0 J in all: gelu" in repr(found)


def test_eager_against_compiled_shows_what_fusing_replaced(made):
    eager = made({("addmm", None): 100, ("gelu", None): 30, ("add", None): 20})
    compiled = made({("mm", None): 99, ("fused(gelu, add)", None): 9, ("fused(add)", None): 6})
    assert changes(ge.compare(eager, compiled).operators) == [
        ("gelu", -30, "vanished"),
        ("add", -20, "vanished"),
        ("fused kernels", 15, "appeared"),
        ("mm and addmm", -1, "within_noise"),
    ]
    assert "fused(add)" in [row.name for row in ge.compare(compiled, compiled).operators]


def test_a_profile_with_no_parts_is_not_taken_for_one_whose_operators_vanished(pair):
    before, after = pair
    whole_only = replace(after, parts=[], warnings=["No parts."], warning_codes=["no_breakdown"])
    found = ge.compare(before=before, after=whole_only)
    assert (type(found), found.warnings) == (ge.Comparison, ["after: No parts."])
    assert type(ge.compare(before, after.step)) is ge.Comparison
    with pytest.raises(ge.GpuEnergyError, match="two profiles at a time"):
        ge.compare(before, after, after)


def test_the_command_and_the_magic_compare_and_every_format_keeps_text_as_text(pair, tmp_path):
    files = [str(tmp_path / name) for name in ("p.json", "q.json")]
    for profile, file in zip(pair, files, strict=True):
        profile.save(file)
    saves = [f"--save={tmp_path}/c.{suffix}" for suffix in ("json", "csv", "svg", "html")]
    output = CliRunner().invoke(command, [*files, *saves]).output
    loaded = ge.load(tmp_path / "c.json")
    assert "vanished" in output
    assert "\x1b" not in output
    assert changes(loaded.operators) == changes(ge.compare(*pair).operators)
    rows = list(csv.DictReader((tmp_path / "c.csv").open(encoding="utf-8-sig")))
    parts_j = [float(row["difference_j"]) for row in rows if row["row"] not in ("step", "module")]
    assert sum(parts_j) == pytest.approx(-39)
    assert "gelu" in "".join(ElementTree.parse(tmp_path / "c.svg").getroot().itertext())
    assert "<script>&" not in (tmp_path / "c.html").read_text(encoding="utf-8")
    with running_shell() as shell:
        shell.user_ns |= dict(zip("pq", pair, strict=True))
        shell.run_cell("%gpuenergy_compare -q -v c p q").raise_error()
        assert shell.user_ns["c"].operators == loaded.operators


def test_the_first_version_of_the_format_opens():
    found = ge.load(Path(__file__).parents[1] / "samples" / "step-profile-comparison-1.json")
    assert "SIMULATED" in repr(found)
    assert [row.verdict for row in found.operators if row.name == "gelu"] == ["vanished"]


def test_a_row_of_joined_layers_never_leaves_one_of_them_out(made):
    one, two = made({("mm", "0"): 100}), made({("mm", "0"): 100, ("mm", "1"): 100})
    rows = [("1 (Layer)", 100, "appeared"), ("0 (Layer)", 0, "within_noise")]
    assert changes(ge.compare(one, two).modules) == rows


def test_a_model_whose_class_changed_keeps_a_name(made):
    before = made({("mm", ""): 100})
    after = replace(before, modules=[replace(before.modules[0], kind="Quantized")])
    assert changes(ge.compare(before, after).modules) == [("Layer → Quantized", 0, "within_noise")]


def test_tables_that_are_scaled_to_equal_work_say_so(made):
    before, after = (made({("mm", "fc"): 100}, counts={"images": count}) for count in (64, 32))
    assert "Operator, for 64 images" in repr(ge.compare(before, after))


def test_a_profile_with_no_operators_still_has_its_columns(repeated):
    assert list(whole_step(repeated(1)).to_dataframe()["energy_j"]) == []
