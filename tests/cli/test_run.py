import gc
import json
import os
import re
import subprocess
from contextlib import closing
from pathlib import Path

import pytest

import gpuenergy_magic as ge
from gpuenergy_magic.cli.main import main
from gpuenergy_magic.cli.run.child_process import Runner
from gpuenergy_magic.devices.simulated.cards import Card
from gpuenergy_magic.recording.marks import Marks
from gpuenergy_magic.recording.marks_file import Listener, label_line, send
from gpuenergy_magic.system.clock import now_s, sleep
from tests.cli.commands import GPUENERGY, eventually, gpuenergy, limits_w, python, run_in_process

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def in_tmp(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def measured(*words):
    done = gpuenergy("run", "--save", "m.json", *words)
    assert done.returncode == 0, done.stderr
    return ge.load("m.json")


@pytest.fixture
def run_here(fake_time, monkeypatch):
    """`gpuenergy run` in this process, by the fake clock. `work` stands in for the command."""
    monkeypatch.setattr(gc, "freeze", lambda: None)
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")  # so that it is put back

    def invoke(*words, work=None):
        if work is not None:
            monkeypatch.setattr(Runner, "run", lambda *_: work() or 0)
        return run_in_process(main, "run", *words)

    return invoke


@pytest.fixture
def measured_here(run_here):
    def measure(*words, work=None):
        done = run_here("--save", "m.json", *words, work=work)
        assert done.exit_code == 0, done.stderr
        return ge.load("m.json")

    return measure


def labels(measurement):
    return [phase.label for phase in measurement.phases if phase.label]


def test_streams_descriptors_and_status_pass_through(world):
    reader, writer = os.pipe()
    script = f"cat; echo err >&2; echo extra >&{writer}; exit 7"
    done = gpuenergy("run", "bash", "-c", script, input="in\n", pass_fds=[writer])
    os.close(writer)
    assert (done.returncode, done.stdout) == (7, "in\n")
    assert done.stderr.startswith("err\nSIMULATED")
    with open(reader) as extra:
        assert extra.read() == "extra\n"


@pytest.mark.parametrize("probe", ["env", "ls /proc/self/fd", "env --list-signal-handling true"])
def test_the_command_inherits_what_it_would_without_us(world, probe):
    def seen(*wrapper):
        kept = {k: v for k, v in os.environ.items() if not k.startswith(("LC_", "LANG"))}
        words = ["nohup", *wrapper, *probe.split()]
        done = subprocess.run(words, env=kept, capture_output=True, text=True)
        lines = done.stdout.splitlines() + re.findall(r"^[A-Z]+ +\(.*", done.stderr, re.MULTILINE)
        return [line for line in lines if not line.startswith("GPUENERGY_MARKS=")]

    assert seen(*GPUENERGY, "run") == seen() != []


@pytest.mark.parametrize(
    ("content", "mode", "status"),
    [
        (None, 0, 127),
        (b"exit 5", 0o644, 126),
        (b"exit 5", 0o755, 5),
        (b"\x7fELF\0", 0o755, 126),
        (b"#!/no/such/interpreter\n", 0o755, 127),
    ],
)
def test_statuses_are_a_shells(run_here, world, content, mode, status):
    if content:
        Path("program").write_bytes(content)
        Path("program").chmod(mode)
    done = run_here("./program")
    assert done.exit_code == status
    assert "Traceback" not in done.stderr


def test_a_crash_is_measured(world):
    crash = python("ge.burn(0.3); os.kill(os.getpid(), signal.SIGKILL)")
    done = gpuenergy("run", "--json", "--label", "doomed", *crash)
    found = json.loads(done.stdout)
    assert (done.returncode, found["label"]) == (137, "doomed")
    assert found["active"]["energy_j"] == pytest.approx(0.3 * 680, rel=0.1)
    assert found["active"]["duration_s"] == pytest.approx(0.3, abs=0.07)


def test_with_no_gpu_the_command_runs_and_one_message_says_why(run_here, capfd):
    done = run_here("--wait-idle", "--live", "--k20power", "sh", "-c", "echo hi; exit 3")
    assert (done.exit_code, capfd.readouterr().out, done.stdout) == (3, "hi\n", "")
    assert re.fullmatch(r"gpuenergy: Nothing is being measured. No NVIDIA driver.*\n", done.stderr)


@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        ("--save m.txt", 125, "which format"),
        ("--save nowhere/m.json", 125, "no directory"),
        ("--gpus 3", 125, "ordinal 3"),
        ("--power-limit 20", 125, "200 to 700 W"),
        ("--active-above nan", 2, "not a number"),
        ("--idle-timeout 3", 2, "needs --wait-idle"),
    ],
)
def test_bad_options_are_refused_before_the_work(run_here, world, options, status, message):
    done = run_here(*options.split(), "touch", "ran")
    assert done.exit_code == status
    assert message in done.stderr
    assert len(done.stderr.splitlines()) <= 2
    assert not Path("ran").exists()


def test_a_failed_save_loses_neither_the_figures_nor_the_other_files(run_here, world):
    def work():
        ge.burn(0.1)
        Path("gone").rmdir()

    Path("gone").mkdir()
    done = run_here("--save=gone/m.json", "--save=m.csv", "--save=m.html", "true", work=work)
    assert done.exit_code == 125
    assert re.search(r"J in .*Cannot write gone/m.json", done.stderr, re.DOTALL)
    assert "sm_clock_mhz" in Path("m.csv").read_text()
    assert "<svg" in Path("m.html").read_text()


def test_only_the_gpu_that_the_command_used_is_counted(simulate):
    world = simulate(Card(), Card())
    m = measured("--active-above", 900, *python("ge.burn(0.6, gpu=1)"))
    assert [gpu.uuid for gpu in m.gpus] == [world.uuid(1)]
    assert (m.active.duration_s, m.active.threshold_w) == (0, 900)


def test_python_marks_phases_through_a_nested_run(world):
    code = "ge.label('two\\nlines'); ge.burn(0.3); ge.label('é'); time.sleep(0.1)"
    m = measured(*GPUENERGY, "run", *python(code))
    assert labels(m) == ["two\nlines", "é"]
    assert m.phases[1].above_idle_energy_j == pytest.approx(0.3 * 605, rel=0.05)


def test_counts_reach_a_run_and_the_one_around_it(measured_here, world):
    counts = "for n in (100, 1e-7, 28, 'many', 10**400): ge.count(n, 'to\"kens')"
    outer = measured_here(*GPUENERGY, "run", "--save", "inner.json", *python(counts))
    for m in (outer, ge.load("inner.json")):
        assert (m.work.count, m.work.unit, m.phases) == (pytest.approx(128), 'to"kens', [])
        assert any("not a number" in warning for warning in m.warnings)


def test_the_documented_shell_line_marks_phases_and_is_harmless_alone(measured_here, world):
    line = re.search(
        r"^echo train .*", (ROOT / "docs/reference/commands.md").read_text(), re.MULTILINE
    )[0]
    script = ["sh", "-ec", line]
    assert labels(measured_here(*script)) == ["train"]
    assert subprocess.run(script).returncode == 0
    gone = os.environ | {"GPUENERGY_MARKS": "/no/such/file"}
    assert subprocess.run(script, env=gone, capture_output=True).returncode == 0
    assert subprocess.run(python("ge.label('x')"), env=gone).returncode == 0


def test_marks_that_overwrite_the_file_are_read_whole(tmp_path):
    names, marks = ["load", "train", "evaluation"], Marks()
    with closing(Listener(str(tmp_path), marks, "id")) as listener:
        for name in names:
            Path(listener.path).write_text(f"{name}\n")
            eventually(lambda name=name: marks.current.text == name)
    assert [text for _, text in marks.after(0, 10)[0]] == names


def test_a_mean_and_its_methods_say_that_they_include_the_tail(run_here, world):
    done = run_here("--wait-idle", "--repeat", 2, "--save", "r.json", "true")
    for text in (done.stderr, ge.load("r.json").methods()):
        assert "on average of idling outside the command" in text


def test_the_documented_c_line_is_the_one_in_the_cuda_example():
    line = re.search(
        r"^static void mark.*", (ROOT / "docs/reference/commands.md").read_text(), re.MULTILINE
    )[0]
    assert line in (ROOT / "benchmarks/cli_phases.cu").read_text()


def test_a_limit_holds_for_the_command_which_may_nest_its_own(world):
    code = "with ge.measure(power_limit_w=250) as m: pass\nprint(m.gpus[0].power_limit_w.start)"
    done = gpuenergy("run", "--power-limit", 300, "--save", "m.json", *python(code))
    assert done.stdout == "250.0\n"
    limit = ge.load("m.json").gpus[0].power_limit_w
    assert (limit.start, limits_w(world)) == (300, [700])


def test_a_label_that_is_not_utf_8_can_still_be_saved(measured_here, world, monkeypatch):
    def run(_runner, _words, environment):
        send(environment["GPUENERGY_MARKS"], label_line(now_s(), "a\udcff"))
        sleep(0.05)
        return 0

    monkeypatch.setattr(Runner, "run", run)
    m = measured_here("--label", "caf\udce9", "true")
    assert (m.label, labels(m)) == (r"caf\udce9", [r"a\udcff"])


def test_around_a_launcher_the_result_says_that_it_covers_one_node(measured_here, world):
    Path("torchrun").symlink_to("/bin/true")
    assert measured_here("./torchrun").coverage == "This covers this node only."


def test_repeat_gives_a_mean_and_an_interval(run_here, world):
    found = json.loads(run_here("--repeat", 3, "--json", "true", work=lambda: sleep(0.2)).stdout)
    energies_j = [run["energy_j"] for run in found["runs"]]
    assert len(energies_j) == 3
    assert found["energy_j"] == pytest.approx(sum(energies_j) / 3)
    assert found["uncertainty_j"] > 0


def test_repeat_stops_at_a_failure_and_leaves_that_run_out(run_here, world):
    script = "echo >> count; [ $(wc -l < count) -lt 3 ] || exit 9"
    done = run_here("--repeat", 5, "--json", "sh", "-c", script)
    assert (done.exit_code, len(json.loads(done.stdout)["runs"])) == (9, 2)


def test_a_run_that_cannot_start_loses_no_earlier_run(run_here, world):
    Path("program").write_text("echo >> count; [ $(wc -l < count) -lt 2 ] || rm program")
    Path("program").chmod(0o755)
    done = run_here("--repeat", 5, "--save", "r.json", "./program")
    assert (done.exit_code, len(ge.load("r.json").runs)) == (127, 2)
    assert "command not found" in done.stderr


def test_wait_idle_waits_out_a_load_and_records_the_tail(measured_here, simulate):
    world = simulate(Card(noise_w=2))
    world.add_load(0, now_s() - 5, now_s() + 1.5, 200)
    m = measured_here("--wait-idle", "true", work=lambda: sleep(0.1))
    assert m.peak_power_w < 100
    assert (labels(m), m.warnings) == (["(command)", "(tail)"], [])


def test_wait_idle_gives_up_on_a_busy_gpu(measured_here, world):
    world.add_load(0, 0, 1e9, 200)
    m = measured_here("--wait-idle", "--idle-timeout", 0.5, "true")
    assert m.active is None
    assert "did not reach stable idle power in 0.5 s" in m.warnings[0]
    assert "--active-above" in m.warnings[1]


def test_k20power_writes_a_trace_that_adds_up(measured_here, simulate):
    simulate(Card("k20"))
    m = measured_here(
        "--k20power", "--idle-timeout", 1, "--active-above", 55, "true", work=lambda: ge.burn(1)
    )
    (path,) = Path().glob("K20Power_*.trace")
    assert re.fullmatch(rf"K20Power_{re.escape(m.host)}_\d{{16}}\.trace", path.name)
    lines = path.read_text().splitlines()
    assert lines[2].startswith("GPUENERGY_SIMULATE=1 ")
    assert float(lines[5].split()[0]) == pytest.approx(m.active.energy_j, abs=1e-3)
    assert m.active.energy_j == pytest.approx(160, rel=0.1)
    assert m.phases[0].duration_s >= 4
