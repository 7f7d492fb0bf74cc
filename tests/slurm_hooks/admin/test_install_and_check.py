import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from slurm_hooks.admin import check as checking
from slurm_hooks.site.config import load_config, site_prices
from tests.slurm_hooks.rig import Rig

SAMPLES = Path(__file__).parents[2] / "samples"


def test_install_prints_the_lines_and_keeps_the_sites_settings(site):
    for line in (f"Prolog={site.hooks}/prolog", f"Epilog={site.hooks}/epilog", "PrologFlags=Alloc"):
        assert line in site.installed.stdout
    site.set(price_per_kwh=0.3)
    assert site.cli("install", site.hooks).returncode == 0
    assert site_prices(site.accounting).factors.price_per_kwh == 0.3
    assert "another state_dir" in site.cli("install", site.hooks, "--state-dir", site.root).stderr
    shutil.rmtree(site.hooks)
    assert site_prices(site.accounting).factors.price_per_kwh == 0.3


def test_install_leaves_a_sites_own_hook_alone(site):
    (site.hooks / "epilog").write_text("#!/bin/sh\n")
    assert "is not ours" in site.cli("install", site.hooks).stderr
    assert (site.hooks / "epilog").read_text() == "#!/bin/sh\n"


def test_install_writes_the_simulation_down_and_takes_awkward_paths(rig):
    hooks, state = rig.root / "my $hooks é", rig.root / "a state; *"
    places = ("--state-dir", state, "--accounting-dir", rig.accounting)
    environment = os.environ | {"GPUENERGY_SIMULATE": str(rig.world.directory)}
    assert "SIMULATED" in rig.cli("install", hooks, *places, env=environment).stdout
    rig.hooks, rig.config = hooks, hooks / "gpuenergy.toml"
    rig.set(time_limit_s=60, squeue="")
    rig.prolog()
    rig.epilog(1, None)
    assert rig.record()["simulated"]


def test_the_hooks_environment_can_switch_the_simulation_on(install):
    rig = install(simulate="")
    rig.prolog(GPUENERGY_SIMULATE=rig.world.directory)
    rig.epilog()
    assert rig.record()["simulated"]
    assert rig.record()["complete"]


def test_a_site_script_can_chain_to_the_hooks(site):
    advice = next(line for line in site.installed.stdout.splitlines() if "of its prolog" in line)
    (own := site.root / "site-prolog").write_text(f"#!/bin/sh\n(exit 7)\n{advice}\n")
    assert subprocess.run(["sh", own], env={}).returncode == 7  # the site's verdict stands
    (site.root / "zz-gpuenergy").symlink_to(site.hooks / "epilog")
    lines = f"Prolog={own}\nEpilog={site.root}/zz-*\nPrologFlags=Contain"
    site.describe("AutoDetect=nvml", "gpu:2", lines)
    assert Rig.check(site, site.hooks) == ""
    own.write_text(f"#!/bin/sh\n# {advice}\n")
    assert f"Call it from {own}" in site.check(site.hooks)


def test_check_finds_the_hooks_and_says_how_to_mend_each_problem(site):
    site.describe("", more=f"Prolog={site.hooks}/prolog\nPrologEpilogTimeout=60")
    site.state.chmod(0o777)
    shutil.rmtree(site.accounting)
    script = site.hooks / "epilog"
    script.write_text(script.read_text().replace(sys.executable, "/missing/python"))
    problems = Rig.check(site)
    for mend in ("give a gpu_map", "chmod go-w", "Mount or", "Add Epilog=", "PrologFlags=Alloc"):
        assert mend in problems
    assert "drains the node if the epilog takes 60 s" in problems


def test_check_looks_at_all_that_the_installed_hooks_would_run(rig, monkeypatch):
    library, copy = rig.root / "lib" / "libnvidia-ml.so.1", rig.root / "copy" / "pynvml.py"
    beside = [copy.with_name(name) / "inner" for name in ("numpy.libs", "__pycache__")]
    for path in (library, copy, *beside):
        path.parent.mkdir(exist_ok=True)
        path.touch()
    places = {"LD_LIBRARY_PATH": str(library.parent), "PYTHONPATH": str(copy.parent)}
    assert rig.cli("install", rig.hooks, env=os.environ | places).returncode == 0
    monkeypatch.setattr(checking, "require_trusted", (seen := set()).add)
    rig.answer_as_slurm()
    list(checking._hooks(rig.hooks, load_config(rig.config)))
    python = map(Path, (sys.executable, os.__file__, shutil.__file__, checking.__file__))
    assert {library, library.parent, copy, *beside, rig.root / "squeue", *python} <= seen


@pytest.mark.parametrize(
    ("gres", "gpu_map", "problem"),
    [
        ("gpu:h100:2(S:0,1),gpu:1,shard:8", None, "GPU 2 matches no board"),
        ("gpu:2", [1], "GPU 1 matches no board, so its energy is unknown. Correct the gpu_map"),
        ("gpu:2", [1, 1], "this board for several numbers"),
    ],
)
def test_check_names_a_gpu_that_would_go_unmeasured(site, gres, gpu_map, problem):
    site.describe("AutoDetect=nvml", gres)
    if gpu_map:
        site.config.write_text(f"{site.config.read_text()}default = {gpu_map}\n")
    assert problem in site.check(site.hooks)


@pytest.mark.parametrize("file", ["slurm.conf", "slurmdbd.conf", "sacctmgr"])
def test_install_follows_private_data(site, file):
    site.describe("", more="AccountingStorageType=accounting_storage/slurmdbd")
    with (site.root / file).open("a") as text:
        is_program = file == "sacctmgr"
        text.write("#!/bin/sh\necho 'PrivateData   = jobs'" if is_program else "PrivateData=Jobs")
    (site.root / file).chmod(0o755)
    environment = {"SLURM_CONF": str(site.root / "slurm.conf"), "PATH": str(site.root)}
    places = ("--state-dir", site.state, "--accounting-dir", site.root / "private")
    done = site.cli("install", site.root / "new", *places, env=environment)
    assert "PrivateData=jobs" in done.stdout
    config = load_config(site.root / "new" / "gpuenergy.toml")
    assert (config.readers, config.own_jobs) == ("owner", True)
    assert (site.root / "private" / "jobs").stat().st_mode & 0o077 == 0
    assert "every user can read" in site.cli("install", site.hooks, env=environment).stderr


def test_a_private_setting_of_slurmdbd_is_never_missed_in_silence(site):
    lines = f"AccountingStorageType=accounting_storage/slurmdbd\nProlog={site.hooks}/prolog"
    site.describe("AutoDetect=nvml", more=lines)
    site.answer_as_slurm()
    environment = {"SLURM_CONF": str(site.root / "slurm.conf"), "PATH": str(site.hooks)}
    assert "PrivateData is unknown" in site.cli("install", site.hooks, env=environment).stderr
    assert "PrivateData is unknown" in site.cli("check", site.config, env=environment).stdout
    sacctmgr = site.root / "sacctmgr"  # beside squeue, but not on PATH, as under cron
    sacctmgr.write_text("#!/bin/sh\necho 'PrivateData   = events,jobs'")
    sacctmgr.chmod(0o755)
    checked = site.cli("check", site.config, env=environment)
    assert (checked.returncode, "PrivateData=jobs, but" in checked.stdout) == (1, True)


@pytest.mark.parametrize(("tres", "named"), [("", 1), ("gres/gpu:h100", 1), ("gres/gpu,bb/x", 0)])
def test_check_wants_slurm_to_account_for_gpus(site, monkeypatch, tres, named):
    monkeypatch.setenv("PATH", str(site.root))
    lines = f"AccountingStorageType=accounting_storage/slurmdbd\nAccountingStorageTRES={tres}"
    site.describe("AutoDetect=nvml", more=lines)
    assert site.check(site.hooks).count("AccountingStorageTRES") == named


def test_check_wants_the_running_controller_to_account_for_gpus(site, monkeypatch):
    monkeypatch.setenv("PATH", str(site.root))
    lines = "AccountingStorageType=accounting_storage/slurmdbd\nAccountingStorageTRES=gres/gpu"
    site.describe("AutoDetect=nvml", more=lines)
    site.set(squeue=str(site.root / "squeue"))
    for in_force, needs_restart in (("cpu,mem", True), ("cpu,mem,gres/gpu", False)):
        scontrol = site.root / "scontrol"
        scontrol.write_text(f"#!/bin/sh\necho 'AccountingStorageTRES   = {in_force}'")
        scontrol.chmod(0o755)
        assert ("Restart slurmctld" in site.check(site.hooks)) == needs_restart


def test_check_names_what_would_keep_a_month_from_being_billed(site, monkeypatch):
    monkeypatch.setenv("PATH", str(site.root))
    environment = {"SLURM_CONF": str(site.root / "slurm.conf")}

    def shown():
        return site.cli("check", site.hooks, "--node", "n1", env=environment).stdout

    assert "no price_per_kwh" in shown()
    assert "Without slurmdbd" in shown()
    site.set(price_per_kwh=0.25)
    lines = "AccountingStorageType=accounting_storage/slurmdbd\nAccountingStorageTRES=gres/gpu"
    site.describe("AutoDetect=nvml", "gpu:2,shard:8", lines)
    assert "gres/shard" in shown()
    site.describe("AutoDetect=nvml", "gpu:2,shard:8", f"{lines},gres/shard")
    assert not any(text in shown() for text in ("price_per_kwh", "slurmdbd", "gres/shard"))


def test_the_advised_links_leave_the_sites_scripts_outside_the_job(site):
    for hook in ("prolog", "epilog"):
        (site.root / f"{hook}.d").mkdir()
        (site.root / f"{hook}.d" / "50-diagnostic").touch()
    links = [line for line in site.installed.stdout.splitlines() if "ln -s" in line]
    subprocess.run(["sh", "-ec", "\n".join(links)], cwd=site.root, check=True)
    site.describe("AutoDetect=nvml", more="Prolog=prolog.d/*\nEpilog=epilog.d/*\nPrologFlags=Alloc")
    assert site.check(site.hooks) == ""
    (site.root / "prolog.d/00-gpuenergy").rename(site.root / "prolog.d/zz-gpuenergy")
    (site.root / "epilog.d/zz-gpuenergy").rename(site.root / "epilog.d/00-gpuenergy")
    prolog, epilog = site.check(site.hooks).splitlines()
    assert "name the link 00-gpuenergy" in prolog
    assert "name the link zz-gpuenergy" in epilog


def test_the_scripts_are_ready_and_pass_shellcheck(rig):
    assert subprocess.check_output([rig.hooks / "prolog", "--self-test"], env={}) == b"ready\n"
    if shutil.which("shellcheck"):
        subprocess.run(["shellcheck", rig.hooks / "prolog"], check=True)


def test_the_samples_of_version_1_open(tmp_path):
    assert load_config(SAMPLES / "hooks-config-v1.toml").factors.currency == "EUR"
    shutil.copy(SAMPLES / "site-v1.json", tmp_path / "site.json")
    assert site_prices(tmp_path).factors.pue == pytest.approx(1.3)
