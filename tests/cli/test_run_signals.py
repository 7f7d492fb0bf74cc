import os
import signal
import subprocess
from pathlib import Path

import pexpect
import pytest

from tests.cli.commands import GPUENERGY, eventually, limits_w, python

COUNT_SIGNALS = python("""
reader, writer = os.pipe()
os.set_blocking(writer, False)
signal.set_wakeup_fd(writer)
for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
    signal.signal(number, lambda *_: None)
print("ready", flush=True)
first = os.read(reader, 1)
time.sleep(0.6)
os.write(writer, b"\\0")
print("got", list(first + os.read(reader, 9)[:-1]))
""")
WAIT = ["sh", "-c", "echo ready; exec sleep 60"]


def start(*words):
    process = subprocess.Popen(
        [*GPUENERGY, "run", *words],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    assert process.stdout.readline() == "ready\n"
    return process


def on_terminal(program, *words):
    return pexpect.spawn(
        program, list(words), encoding="utf-8", timeout=40, env=os.environ | {"TERM": "xterm"}
    )


@pytest.mark.parametrize("send", [os.kill, os.killpg])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_reaches_the_command_once(world, send, number):
    process = start(*COUNT_SIGNALS)
    send(process.pid, number)
    output, summary = process.communicate()
    assert (process.returncode, output) == (0, f"got [{number.value}]\n")
    assert "J in" in summary


def test_ctrl_c_reaches_the_command_once(world):
    terminal = on_terminal(*GPUENERGY, "run", *COUNT_SIGNALS)
    terminal.expect("ready")
    terminal.sendintr()
    terminal.expect(r"got \[2\]")
    terminal.expect(pexpect.EOF)
    assert terminal.wait() == 0


def test_ctrl_c_keeps_the_measurement_ends_the_repeats_and_restores_the_limit(world):
    terminal = on_terminal(*GPUENERGY, "run", "--repeat", "3", "--power-limit", "300", *WAIT)
    terminal.expect("ready")
    terminal.sendintr()
    terminal.expect(pexpect.EOF)
    assert "limit 300 W" in terminal.before
    assert (terminal.wait(), limits_w(world)) == (130, [700])


def test_ctrl_c_while_waiting_for_idle_runs_nothing(world):
    world.add_load(0, 0, 1e9, 200)
    terminal = on_terminal(*GPUENERGY, "run", "--wait-idle", *WAIT)
    terminal.expect("Waiting for stable idle power")
    terminal.sendintr()
    terminal.expect(pexpect.EOF)
    assert "ready" not in terminal.before
    assert terminal.wait() == 130


def test_ctrl_z_and_fg_work_and_the_live_row_is_given_back(world, tmp_path):
    script = tmp_path / "ask"
    script.write_text("[ -t 0 ] && [ -t 1 ] && echo $$ > $0.pid; read line; echo heard-$line")
    shell = on_terminal("bash", "--norc", "-i")
    shell.sendline(f"{' '.join(GPUENERGY)} run --live sh {script}")
    shell.expect(r"SIMULATED: 7\d W")
    shell.sendcontrol("z")
    shell.expect_exact("\x1b[r")
    shell.expect("Stopped")
    state = Path(f"/proc/{Path(f'{script}.pid').read_text().strip()}/stat")
    eventually(lambda: ") T " in state.read_text())
    shell.sendline("fg")
    shell.expect("so far")
    shell.sendline("this")
    shell.expect("heard-this")
    shell.expect_exact("\x1b[r")
    shell.expect("J in")
    shell.close()


def test_a_closed_pipe_ends_the_command_as_usual(world):
    process = start("yes", "ready")
    process.stdout.close()
    assert "J in" in process.stderr.read()
    assert process.wait() == 128 + signal.SIGPIPE
    process.stderr.close()


def test_the_status_survives_a_closed_standard_error(world):
    line = f"{' '.join(GPUENERGY)} run sh -c 'exit 4' <&- 2>&-"
    assert subprocess.run(["sh", "-c", line]).returncode == 4
