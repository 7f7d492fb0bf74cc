"""Run as a script, it passes for Windows or macOS and uses each part of the product once.

Other people's modules choose their code by the platform, so they load while it is the true one.
"""

import contextlib
import io
import os
import select
import signal
import subprocess
import sys
import time

import click.testing
import numpy  # noqa: F401
import platformdirs  # noqa: F401
from IPython.core.interactiveshell import InteractiveShell

NOT_ON_MACOS = {
    os: "waitid P_PID pipe2 sched_getaffinity pidfd_open",
    signal: "sigtimedwait sigwaitinfo SIGRTMIN",
    select: "epoll",
    time: "CLOCK_BOOTTIME",
}
NOR_ON_WINDOWS = {
    os: "fork register_at_fork pread posix_spawn fchmod geteuid getuid getpgrp getpgid killpg nice "
    "uname set_blocking RTLD_NOLOAD O_NONBLOCK O_CLOEXEC WNOHANG",
    signal: "SIGKILL SIGHUP SIGQUIT SIGUSR1 SIGUSR2 SIGALRM SIGPIPE SIGXFSZ SIGCHLD SIGCONT "
    "SIGTSTP pthread_sigmask",
    select: "poll",
    time: "clock_gettime",
}


def hide_proc(event, arguments):
    if event == "open" and str(arguments[0]).startswith("/proc"):
        raise FileNotFoundError(arguments[0])


def pass_for(platform):
    sys.platform = platform
    sys.addaudithook(hide_proc)
    for missing in [NOT_ON_MACOS, NOR_ON_WINDOWS] if platform == "win32" else [NOT_ON_MACOS]:
        for module, names in missing.items():
            for name in names.split():
                vars(module).pop(name, None)
    if platform == "win32":
        subprocess._USE_POSIX_SPAWN = False
        sys.modules.update(dict.fromkeys(["fcntl", "pwd", "grp", "resource", "termios"]))


def use_the_api(log):
    import gpuenergy_magic as ge

    for _ in range(2):
        with ge.measure() as m:
            ge.label("phase")
            ge.count(3, "images")
    assert (m.energy_j, m.warning_codes, m.work.count) == (None, ["not_measured"], 3)
    assert m.phases[-1].label == "phase"

    ran = []
    repeated = ge.repeat(lambda: ran.append("repeat"))
    compared = ge.compare(repeated, m)
    swept = ge.sweep(lambda size: ran.append(size), {"size": [1, 2]})
    session = ge.Session()
    with session.measure("step"):
        ran.append("step")
    assert ran == ["repeat", 1, 2, "step"]
    for result in (m, repeated, swept, session.report()):
        assert "only on Linux" in repr(result)
    assert "unknown" in repr(compared)

    corrected = ge.load(log)
    assert round(corrected.energy_j) == 1000
    for result in (m, repeated, compared, swept, session.report(), corrected):
        for suffix in ("json", "csv", "html"):
            result.save(f"saved.{suffix}")
        assert repr(ge.load("saved.json")) == repr(result)
    corrected.save("saved.svg")


def use_the_magics(shell):
    shell.run_line_magic("load_ext", "gpuenergy_magic")
    for cell in ("%%gpuenergy\nran += 1", "%gpuenergy_session on\nran += 1", "%gpuenergy_monitor"):
        shell.user_ns["ran"] = 0
        with contextlib.redirect_stderr(said := io.StringIO()):
            shell.run_cell(cell).raise_error()
        assert shell.user_ns["ran"] == cell.count("ran")
        assert said.getvalue().count("\n") == said.getvalue().count("only on Linux") == 1


def use_the_commands(log):
    from gpuenergy_magic.cli.main import main

    def command(*words):
        return click.testing.CliRunner().invoke(main, words, catch_exceptions=False)

    run = ["run", "--live", "--wait-idle", "--save", "run.json", "/bin/sh", "-c", "exit 3"]
    for words, status in ((run, 3), (["devices"], 1), (["limit"], 1), (["calibrate"], 1)):
        done = command(*words)
        assert (done.exit_code, done.output.count("\n")) == (status, 1), done.output
        assert "only on Linux" in done.output
    assert "only on Linux" in command("analyze", "run.json").output
    assert "100 W" in command("analyze", log).output


if __name__ == "__main__":
    shell = InteractiveShell.instance()
    pass_for(sys.argv[1])
    use_the_api(sys.argv[2])
    use_the_magics(shell)
    use_the_commands(sys.argv[2])
