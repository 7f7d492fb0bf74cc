"""The study magics in a terminal shell, which needs no kernel."""

import re
import sys

import pytest
from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

import gpuenergy_magic as ge
from gpuenergy_magic.notebook.flags import PROFILE

ONCE = "-q -n 1 -r 1"


@pytest.fixture
def terminal(cell_time, world, monkeypatch):
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    shell = InteractiveShell(config=Config({"HistoryManager": {"enabled": False}}))
    ge.load_ipython_extension(shell)
    shell.user_ns.update(ge=ge, seen=[])
    yield shell
    ge.unload_ipython_extension(shell)


def run(shell, *cells):
    for cell in cells:
        shell.run_cell(cell, store_history=True).raise_error()
    return shell.user_ns


def test_a_repeated_cell_runs_among_the_notebooks_variables(terminal, capsys):
    names = run(terminal, "n = 0", "%%gpuenergy -n 3 -r 2 --per 10 tokens -v m\nn += 1")
    assert (names["n"], len(names["m"].runs), names["m"].work.count) == (6, 2, 10)
    assert "2 runs of 3 loops" in capsys.readouterr().out


def test_an_interrupt_stores_the_finished_runs_and_stops_the_notebook(terminal):
    cell = "%%gpuenergy -n 1 -r 5 -v m\nseen.append(1)\nif len(seen) == 3: raise KeyboardInterrupt"
    assert isinstance(terminal.run_cell(cell).error_in_exec, KeyboardInterrupt)
    assert len(terminal.user_ns["m"].runs) == 2


def test_compare_names_its_entries_after_the_variables(terminal, tmp_path, capsys):
    run(terminal, "%gpuenergy -q -v a ge.burn(0.05)", "%gpuenergy -q -v b ge.burn(0.5)")
    names = run(terminal, f"%gpuenergy_compare -v c a, b --save {tmp_path}/c.svg  # which?")
    assert [entry.name for entry in names["c"].entries] == ["a", "b"]
    assert "single run" in capsys.readouterr().out
    assert (tmp_path / "c.svg").read_text().startswith("<svg")


@pytest.mark.parametrize(
    ("values", "seen"),
    [
        ("x=1,2", [1, 2]),
        ("x = 1, 2 --label 'a; b=1'", [1, 2]),
        ("x=[2 ** k for k in range(2)]  # powers", [1, 2]),
        ("x=['a b', ';', '{seen}']", ["a b", ";", "{seen}"]),
        ("y=[1, 2] --no-sync; x = y", [1, 2]),
        ("y=[1, 2] z=(10,); x = y * z", [10, 20]),
    ],
)
def test_a_sweep_takes_values_as_people_type_them(terminal, values, seen):
    assert run(terminal, f"%%gpuenergy_sweep {ONCE} {values}\nseen.append(x)")["seen"] == seen


def test_a_sweep_makes_a_choice_and_names_the_line_that_failed(terminal, capsys, tmp_path):
    flags = f"-n 1 -r 1 --max-slowdown 5% --host-w 400 --save {tmp_path}/s.md"
    run(terminal, f"%%gpuenergy_sweep {flags} x=[2, 1, 0]\nassert x\nge.burn(x)")
    shown = capsys.readouterr().out
    assert "Choose x=1: it uses the least energy per execution within 5% of the fastest" in shown
    assert "counting 400 W for the host" in shown
    assert "x=0 failed. AssertionError (line 2: assert x)" in shown
    assert "| x=0 | failed |" in (tmp_path / "s.md").read_text(encoding="utf-8")


def test_a_sweep_over_power_limits(real_time, terminal):
    names = run(terminal, f"%%gpuenergy_sweep power_limits_w=300,400 {ONCE} -v s\nge.burn(0.02)")
    limits_w = [point.result.runs[0].gpus[0].power_limit_w.start for point in names["s"].points]
    assert limits_w == [300, 400]


@pytest.mark.parametrize(
    ("cell", "cause"),
    [
        ("%%gpuenergy_sweep\nseen.append(1)", "batch="),
        ("%%gpuenergy_sweep x=[1, 2\nseen.append(1)", "not a Python expression"),
        ("%%gpuenergy_sweep x=[1] oops\nseen.append(1)", "oops"),
        ("%%gpuenergy_sweep x=missing\nseen.append(1)", "NameError"),
        ("%%gpuenergy_sweep x=3\nseen.append(1)", "list of one or more"),
        ("%%gpuenergy_sweep x=[1] --save s.png\nseen.append(1)", "format"),
        ("%%gpuenergy_sweep x=[1, 2]\n1 / 0", "Every point"),
        ("%%gpuenergy_sweep -n $x x=[1, 2]\nseen.append(1)", "only --per can follow"),
        ("%%gpuenergy_sweep --per $typo images x=[1]\nseen.append(1)", "typo"),
        ("%gpuenergy_last", "Nothing has been measured"),
        ("%gpuenergy_compare seen seen", "seen is of type list"),
        ("%gpuenergy_compare a b -n 3", "only the flags"),
        ("%gpuenergy_compare seen['a b", "not a Python expression"),
        ("%gpuenergy_compare seen seen -v", "-v: expected one argument"),
        ("%%gpuenergy_profile --model\nseen.append(1)", "--model: expected one argument"),
        ("%%gpuenergy_profile --model -n 3\nseen.append(1)", "--model: expected one argument"),
        ("%%gpuenergy_profile --model  # which?\nseen.append(1)", "--model: expected one"),
        ("%%gpuenergy_sweep --raw x=[1]\nseen.append(1)", "not --raw"),
        ("%gpuenergy_monitor --gpus", "--gpus: expected one argument"),
        ("%gpuenergy_monitor --gpus 0 --stop", "not both"),
        ("%gpuenergy_last extra", "not a flag"),
        ("%gpuenergy_session sideways", "on, off"),
        ("%gpuenergy_session report --gpus 0", "only with"),
        ("%gpuenergy_session off --no-sync", "only with"),
        ("%gpuenergy_session on --gpus 7", "7"),
    ],
)
def test_a_bad_line_is_explained(terminal, cell, cause):
    with pytest.raises(UsageError, match=cause):
        run(terminal, cell)
    assert terminal.user_ns["seen"] == []


def test_every_cell_is_counted_once_whatever_it_does(real_time, terminal, capsys):
    run(terminal, "%gpuenergy_session on", "%gpuenergy_session on")
    run(terminal, "import os\nge.burn(0.05)", "%%capture\nget_ipython().run_cell('x = 1')", "")
    run(terminal, "%%gpuenergy -q\ny = 2")
    terminal.run_cell("1 / 0", store_history=True)
    run(terminal, "%gpuenergy_session off", "z = 3")
    footers = [line[:3] for line in capsys.readouterr().out.splitlines() if "GPU: " in line]
    report = run(terminal, "%gpuenergy_session report -v r")["r"]
    assert [cell.name[:9] for cell in report.cells] == [
        "[3] ge.bu",
        "[4] get_i",
        "[5] y = 2",
        "[6] 1 / 0",
    ]
    assert footers == ["[3]", "[4]", "[6]"]
    assert run(terminal, "%gpuenergy_session reset", "%gpuenergy_session -v r")["r"].cells == []


def test_without_a_gpu_the_mode_says_so_once_and_stays_off(terminal, monkeypatch, capsys):
    monkeypatch.delenv("GPUENERGY_SIMULATE")
    run(terminal, "%gpuenergy_session on", "x = 1", "%gpuenergy_session off")
    output = capsys.readouterr()
    assert (output.out, output.err.count("will not be measured")) == ("", 1)


def test_a_price_in_a_label_is_no_variable(terminal):
    names = run(terminal, "x = 2", "%gpuenergy -q -v m --label 'costs $5 at $x' pass")
    assert names["m"].label == "costs $5 at 2"


def test_unloading_leaves_nothing_behind(terminal):
    run(terminal, "%gpuenergy_session on")
    ge.unload_ipython_extension(terminal)
    assert "EveryCell" not in repr(terminal.events.callbacks)
    assert terminal.find_line_magic("gpuenergy_session") is None


@pytest.mark.parametrize(("switch", "names"), [("on", ["x = 1", "y = 2"]), ("off", ["x = 1"])])
def test_a_session_outlasts_a_reload(terminal, switch, names):
    run(terminal, "%gpuenergy_session on", "x = 1", f"%gpuenergy_session {switch}")
    ge.unload_ipython_extension(terminal)
    ge.load_ipython_extension(terminal)
    report = run(terminal, "y = 2", "%gpuenergy_session report -v r")["r"]
    assert [cell.name[4:] for cell in report.cells] == names


def test_a_repeat_that_fails_shows_the_users_line_and_not_ours(terminal, capsys):
    run(terminal, "x = 1")
    assert not terminal.run_cell("%%gpuenergy -n 1 -r 3\n\n1 / 0", store_history=True).success
    shown = re.sub(r"\x1b\[[0-9;]*m", "", capsys.readouterr().out)
    assert re.search(r"(In\[2\]|input-2-).*--> 3 1 / 0", shown, re.DOTALL)
    assert "ZeroDivisionError" in shown
    assert "pacing.py" not in shown


@pytest.mark.parametrize(
    ("line", "counts"),
    [
        ("--per $batch images batch=[8, 128]", [8, 128]),
        ("batch=[8, 128] --per {n} images; n = 2 * batch", [16, 256]),
        ("--per 3 images batch=[8, 128]", [3, 3]),
    ],
)
def test_each_point_of_a_sweep_counts_its_own_work(terminal, line, counts):
    names = run(terminal, "batch = 64", f"%%gpuenergy_sweep {ONCE} -v s {line}\npass")
    assert [point.result.work.count for point in names["s"].points] == counts


@pytest.mark.parametrize("magic", ["%%gpuenergy -v m\n# a remark\n", "%gpuenergy -v m "])
def test_a_measured_cell_has_one_figure_in_a_session(terminal, capsys, magic):
    run(terminal, "%gpuenergy_session on", f"{magic}ge.burn(0.05)")
    names = run(terminal, "%gpuenergy_session report -q -v r")
    (row,) = names["r"].cells
    assert (row.energy_j, row.duration_s) == (names["m"].energy_j, names["m"].duration_s)
    assert row.name.endswith("ge.burn(0.05)")
    assert "GPU: " not in capsys.readouterr().out


@pytest.mark.parametrize("cell", ["%%gpuenergy\nge.burn(0.1)", "%gpuenergy -n 1 -r 2 ge.burn(0.1)"])
def test_the_last_result_can_be_had_again(terminal, capsys, cell):
    run(terminal, cell)
    shown = capsys.readouterr().out
    assert repr(run(terminal, "x = 1", "%gpuenergy_last -v again")["again"]) == shown.rstrip()
    assert capsys.readouterr().out == shown


@pytest.mark.parametrize("flags", ["-q", ONCE])
def test_inside_a_function_a_statement_sees_its_variables(terminal, flags):
    source = f"def f(k):\n    %gpuenergy {flags} seen.extend(k * n for n in (1, 2))\nf(3)"
    assert run(terminal, source)["seen"] == [3, 6]
    with pytest.raises(UsageError, match="cannot set x"):
        run(terminal, f"def f():\n    %gpuenergy {flags} x = seen.pop()\n    return x\nf()")
    assert terminal.user_ns["seen"] == [3, 6]


def test_a_traceback_quotes_the_magic_as_it_was_typed(terminal, capsys):
    terminal.run_cell("%%gpuenergy -q\n1 / 0", store_history=True)
    shown = re.sub(r"\x1b\[[0-9;]*m", "", capsys.readouterr().out)
    assert "%%gpuenergy -q" in shown
    assert "get_ipython" not in shown


@pytest.mark.parametrize(
    ("line", "names"),
    [
        ("res['a b'] res['c, -q #']", ["res['a b']", "res['c, -q #']"]),
        ("res[1, 2],res.get('a b', None)  # it's", ["res[1, 2]", "res.get('a b', None)"]),
        ("\"res['a b']\" -q 'a'", ["res['a b']", "a"]),
    ],
)
def test_compare_takes_expressions(terminal, line, names):
    run(terminal, "%gpuenergy -q -v a pass", "res = dict.fromkeys(['a b', 'c, -q #', (1, 2)], a)")
    compared = run(terminal, f"%gpuenergy_compare -v c {line}")["c"]
    assert [entry.name for entry in compared.entries] == names


@pytest.mark.parametrize(
    "flag", ["--model nets['a {b}']", "--model=nets['a {b}']", "--model \"nets['a {b}']\""]
)
def test_the_model_of_a_profile_is_an_expression(flag):
    flags, others = PROFILE.read(f"--label '--model x' {flag} -n 3", {"b": 1})
    assert (flags.model, flags.label, flags.number, others) == ("nets['a {b}']", "--model x", 3, [])
