"""A measured cell behaves as it would unmeasured."""

import json

import pytest
from IPython.core.error import UsageError

from gpuenergy_magic.devices.simulated.cards import Card
from gpuenergy_magic.recording.ownership import open_recordings
from gpuenergy_magic.system.clock import sleep
from tests.notebook.shells import running_shell


@pytest.fixture
def shell(cell_time, world):
    with running_shell() as shell:
        shell.user_ns["sleep"] = sleep
        yield shell
        assert not open_recordings()


def run(shell, source):
    return shell.run_cell(source, store_history=True)


def test_gives_the_energy_as_text_and_stores_it(real_time, shell, world, capsys):
    run(shell, "ge.burn(0)")
    run(shell, "%%gpuenergy -v m --label 'a step'\nge.label('work'); ge.burn(0.3)").raise_error()
    m = shell.user_ns["m"]
    assert m.energy_j == pytest.approx(680 * 0.3 + 75 * (m.duration_s - 0.3), rel=0.05)
    assert m.phases[-1].label == "work"
    assert capsys.readouterr().out == f"{m!r}\n"
    assert repr(m).startswith("SIMULATED: a step: ")


@pytest.mark.parametrize(
    "body",
    [
        "x = 6\nx * 7",
        "x = 1\nx;",
        "import asyncio\nx = await asyncio.sleep(0, 5)\nx",
        "x = !echo hello\nx",
        "x = %pwd\nx",
        "pwd",
        "%%capture x\nprint(1)",
        "%%bash --out x\necho hello",
        "\n\n%%capture x\nprint(1)",
        "    x = 3\n    x",
        ">>> x = 4\n>>> x",
        "from __future__ import annotations\ndef f(a: unknown): pass\nx = f.__annotations__",
        "x = '''\n%%gpuenergy\n'''",
        "y = 2\nx = [y * n for n in range(3)]",
        "# only a comment",
        "",
    ],
)
def test_variables_and_value_are_those_of_the_plain_cell(shell, body):
    outcomes = []
    for source in (body, f"%%gpuenergy -q -v m\n{body}"):
        shell.user_ns.pop("x", None)
        result = run(shell, source)
        result.raise_error()
        outcomes.append((result.result, str(shell.user_ns.get("x"))))
    assert outcomes[0] == outcomes[1]
    assert shell.user_ns["m"].duration_s > 0


def test_last_value_reaches_out(shell):
    result = run(shell, "%%gpuenergy -q\n6 * 7")
    assert shell.user_ns["_"] == shell.user_ns["Out"][result.execution_count] == 42


@pytest.mark.parametrize("inner", ["x = 1", "", "1 / 0"])
def test_a_cell_run_inside_does_not_end_the_measurement(shell, inner):
    run(shell, f"%%gpuenergy -q -v m\nget_ipython().run_cell({inner!r})\nsleep(0.2)")
    assert shell.user_ns["m"].duration_s > 0.2


def test_nests_within_itself_and_under_other_magics(shell):
    run(shell, "%%gpuenergy -q -v outer\n%%gpuenergy -q -v inner\nsleep(0.05)").raise_error()
    assert shell.user_ns["outer"].duration_s > shell.user_ns["inner"].duration_s > 0.05
    run(shell, "%%timeit -q -n 3 -r 2\n%%gpuenergy -q -v m\nsleep(0.01)").raise_error()
    assert shell.user_ns["m"].duration_s > 0.06


def test_a_silent_cell_ends_its_measurement(shell):
    shell.run_cell("%%gpuenergy -q -v m\npass", silent=True)
    assert shell.user_ns["m"].duration_s > 0


def test_an_error_fails_the_cell_once_on_its_line_and_is_measured(shell, capsys):
    result = run(shell, "%%gpuenergy\nge.burn(0.05)\n1 / 0")
    out = capsys.readouterr().out
    assert isinstance(result.error_in_exec, ZeroDivisionError)
    assert out.count("Traceback") == 1
    assert "----> 3 1 / 0" in out
    assert "gpuenergy_magic" not in out
    assert "SIMULATED" in out


def test_formatting_the_traceback_is_not_measured(shell):
    moments = []

    def slow_traceback(*_arguments, **_keywords):
        moments.append(open_recordings())
        sleep(0.01)

    shell.showtraceback = slow_traceback
    run(shell, "%%gpuenergy -q\n1 / 0")
    assert moments == [()]
    assert shell.showtraceback is slow_traceback


def test_a_syntax_error_names_its_line_and_measures_nothing(shell):
    result = run(shell, "%%gpuenergy -v m\n\nx = 1\nx +* 2")
    assert result.error_before_exec.lineno == 4
    assert "m" not in shell.user_ns


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--lable x", "--lable"),
        ("--lab x", "--lab"),
        ("train()", "not a flag"),
        ("-v 1x", "not a name"),
        ("-v", "expected one argument"),
        ("--label 'open", "not closed"),
        ("--gpus 5", "ordinal 5"),
        ("--gpus first", "does not name a GPU"),
        ("--save out.xlsx", ".json"),
        ("--save /no/such/out.json", "no directory"),
        ("--per many tokens", "'many'"),
        ("--per nan tokens", "'nan'"),
        ("--per 4096 -q", "unit is missing"),
        ("--per 4096 --", "unit is missing"),
        ("--raw=1", "not --raw="),
        ("-n many", "'many'"),
        ("--power-limit 5", "200"),
        ("--precision 0.5", "such as 1%"),
        ("-n 0", "from 1"),
        ("-r 2 --raw", "single measurement"),
    ],
)
def test_a_bad_flag_is_a_usage_error_before_the_body(shell, capsys, flags, cause):
    result = run(shell, f"%%gpuenergy {flags}\nran = True")
    assert isinstance(result.error_in_exec, UsageError)
    assert cause in capsys.readouterr().err
    assert "ran" not in shell.user_ns


def test_flag_values_may_be_variables(shell):
    run(shell, 'n, name = 8, "it\'s"')
    run(shell, "%%gpuenergy -qv m --per {n*2} tokens --label $name  # why not\npass").raise_error()
    m = shell.user_ns["m"]
    assert (m.work.count, m.work.unit, m.label) == (16, "tokens", "it's")


@pytest.mark.parametrize("flags", ["-qn3 -r=2 -vr --label=-x", "-n 3 -qr 2 -v=r --label '-x'"])
def test_a_value_may_be_joined_to_its_flag(shell, flags):
    run(shell, f"%%gpuenergy {flags}\npass").raise_error()
    repeated = shell.user_ns["r"]
    assert (repeated.number, len(repeated.runs), repeated.label) == (3, 2, "-x")


def test_the_count_of_per_is_for_the_whole_cell_and_for_no_label(shell):
    run(shell, "import gpuenergy_magic as ge")
    cell = '%%gpuenergy -qv m --per 4096 tokens\nge.label("train")\nge.count(4, "tokens")'
    run(shell, cell).raise_error()
    m = shell.user_ns["m"]
    assert (m.work.count, m.counts) == (4100, {"tokens": 4100})
    counted = {name: one.counts for name, one in m.by_label.items() if one.counts}
    assert counted == {"train": {"tokens": 4}}


def test_gpus_chooses_the_boards(shell, simulate):
    world = simulate(Card(), Card(), Card())
    run(shell, "%%gpuenergy -q -v m --gpus 2,0\npass")
    assert [gpu.uuid for gpu in shell.user_ns["m"].gpus] == [world.uuid(2), world.uuid(0)]


@pytest.mark.parametrize(("flag", "waits"), [("", 2), ("--no-sync", 0)])
def test_waits_for_queued_work_unless_told_not_to(shell, monkeypatch, flag, waits):
    calls = []
    monkeypatch.setattr("gpuenergy_magic.recording.recording.wait_for_gpu", lambda: calls.append(1))
    run(shell, f"%%gpuenergy -q {flag}\n1 / 0")
    assert len(calls) == waits


def test_saves_where_the_cell_began(shell, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "elsewhere").mkdir()
    run(shell, "%%gpuenergy -q --save 'a run.json'\n%cd -q elsewhere")
    assert json.loads((tmp_path / "a run.json").read_text())["simulated"]


def test_a_failure_to_save_keeps_the_result(shell, tmp_path, capsys):
    (gone := tmp_path / "gone").mkdir()
    run(shell, f"%%gpuenergy -q -v m --save {gone}/m.csv\n!rmdir {gone}").raise_error()
    assert "Cannot write" in capsys.readouterr().err
    assert shell.user_ns["m"].energy_j > 0


def test_a_power_limit_holds_for_the_cell_even_if_it_fails(real_time, shell, world):
    run(shell, "%%gpuenergy -q -v m --power-limit 300\nge.burn(0.2)\n1 / 0")
    assert shell.user_ns["m"].gpus[0].power_limit_w.start == 300
    world.refresh()
    assert world.requested_limits_w == [700]


def test_repeats_are_handed_over(shell):
    run(shell, "calls = []")
    run(shell, "%%gpuenergy -q -v r -n 3 -r2 --per 4 images\ncalls.append(1)").raise_error()
    repeated = shell.user_ns["r"]
    assert (len(shell.user_ns["calls"]), len(repeated.runs), repeated.work.count) == (6, 2, 4)


def test_an_interrupted_repeat_keeps_its_runs_and_fails_the_cell(shell):
    run(shell, "calls = []")
    body = "calls.append(1)\nif len(calls) > 2: raise KeyboardInterrupt"
    result = run(shell, f"%%gpuenergy -q -v r -n 1 -r 5\n{body}")
    assert isinstance(result.error_in_exec, KeyboardInterrupt)
    assert len(shell.user_ns["r"].runs) == 2


def test_the_line_form_keeps_its_statement_as_typed(shell):
    assert run(shell, "%gpuenergy -q -v m f'{1 - 2}' + \" -q $x\"").result == "-1 -q $x"
    assert shell.user_ns["m"].energy_j > 0
    assert run(shell, "%gpuenergy -q -- -3").result == -3
    assert run(shell, "%gpuenergy -q 3;").result is None
    assert run(shell, "%gpuenergy -q x = 5\nx").result == 5
    assert run(shell, "def f(a):\n    b = %gpuenergy -q a + 1\n    return b\nf(1)").result == 2
    assert isinstance(run(shell, "%gpuenergy -q").error_in_exec, UsageError)


def test_the_line_form_shows_what_was_measured_before_an_error(shell, capsys):
    assert isinstance(run(shell, "%gpuenergy 1 / 0").error_in_exec, ZeroDivisionError)
    assert "SIMULATED" in capsys.readouterr().out


def test_can_be_called_as_a_cell_magic(shell):
    assert shell.run_cell_magic("gpuenergy", "-q -v m", "x = 2\nx + 1") == 3
    assert shell.user_ns["m"].duration_s > 0


def test_without_a_gpu_the_cell_runs_with_one_message(shell, monkeypatch, capsys):
    monkeypatch.delenv("GPUENERGY_SIMULATE")
    assert run(shell, "%%gpuenergy -v m\nx = 1\nx").result == 1
    out, err = capsys.readouterr()
    (message,) = err.splitlines()
    assert "nothing was measured" in message
    assert "driver" in message
    assert "nerg" not in out
    assert shell.user_ns["m"].energy_j is None


def test_help_gives_the_flags(shell, capsys):
    run(shell, "%gpuenergy?")
    out = capsys.readouterr().out
    assert "95% interval" in out
    assert "--per [COUNT] UNIT    The work done" in out
    assert "--precision" in out


def test_reloading_measures_once_and_unloading_leaves_nothing(shell, capsys):
    run(shell, "%reload_ext gpuenergy_magic")
    run(shell, "%%gpuenergy\npass")
    assert capsys.readouterr().out.count("SIMULATED") == 1
    run(shell, "%unload_ext gpuenergy_magic")
    assert isinstance(run(shell, "%%gpuenergy\npass").error_in_exec, UsageError)
    assert not [name for name in shell.magics_manager.magics["line"] if "gpuenergy" in name]


def test_a_terminal_waits_for_the_body(shell):
    assert shell.check_complete("%%gpuenergy -q")[0] == "incomplete"
