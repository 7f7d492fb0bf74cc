"""A power limit for one job. The cards are simulated, and NVML is tests/no_real_nvml's."""

import json
import re
import shutil
from importlib.machinery import PathFinder
from pathlib import Path

import pytest
from click.testing import CliRunner

from gpuenergy_magic.cli.main import main
from gpuenergy_magic.devices.simulated.cards import Card
from gpuenergy_magic.limits.journal import Journal
from gpuenergy_magic.system.clock import boot_id, now_s, sleep
from slurm_hooks.node import job_limits
from slurm_hooks.node.readings import DriverTimeout
from slurm_hooks.site.job_request import read_request
from tests.conftest import NO_REAL_NVML

SAMPLES = Path(__file__).parents[2] / "samples"
ASK = {"SLURM_JOB_COMMENT": "gpuenergy:limit=300"}


@pytest.fixture
def site(install_fast):
    site = install_fast(job_limit_range_w=[100, 500], usual_limit_w=650)
    site.world.set_limit(0, 650)  # the site's own, which is not the default
    return site


def limits_w(site):
    site.world.refresh()
    return list(site.world.requested_limits_w)


@pytest.mark.parametrize(
    ("comment", "asked"),
    [
        ("gpuenergy:limit=300", 300),
        ("run 7; gpuenergy:limit=250W,\udcff\nmore", 250),
        ("gpuenergy:limit=300 gpuenergy:limit=300", 300),
        ("gpuenergy:limit=300 gpuenergy:limit=400", "unclear"),
        *((f"gpuenergy:limit={text}", "unclear") for text in ("", "-5", "3e2", "nan", "٣٠٠")),
        *((f"gpuenergy:limit={text}", "unclear") for text in ("300.5", "$(id)", "9" * 5000)),
        ("gpuenergy:limit 300", "unclear"),
        ("not-gpuenergy:limit=300 gpuenergy:limits=3", None),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_only_a_number_is_taken_from_the_comment(comment, asked):
    assert read_request({"SLURM_JOB_ID": "1", "SLURM_JOB_COMMENT": comment}).limit_w == asked


def test_the_limit_holds_for_the_job_and_is_recorded(site):
    site.prolog(**ASK)
    assert limits_w(site) == [300, 700]
    (found,) = Journal(str(site.world.directory)).read()
    assert (found.entry.owner, found.alive) == ("job 1", True)
    site.work(10, above_idle_w=500)
    site.epilog(SLURM_JOB_COMMENT="edited meanwhile")
    assert limits_w(site) == [650, 700]
    record = site.record()
    (gpu,) = record["gpus"]
    limit = gpu["power_limit_w"]
    assert (gpu["job_limit_w"], limit["start"], limit["end"], limit["changes"]) == (
        300,
        300,
        300,
        [],
    )
    assert gpu["mean_power_w"] == pytest.approx(300, rel=0.03)
    assert (record["complete"], record["warnings"], gpu["warnings"]) == (True, [], [])


def test_the_installed_hooks_set_it_and_put_it_back(install):
    rig = install(job_limit_range_w=[200, 700])
    search_path = re.search(r"(?m)^set -- .* (\S+) \S+$", (rig.hooks / "prolog").read_text())[1]
    assert PathFinder.find_spec("pynvml", search_path.split(":")).origin.startswith(NO_REAL_NVML)
    rig.prolog(1, "0,1", **ASK)
    assert limits_w(rig) == [300, 300]
    rig.epilog(1, "0,1")
    assert limits_w(rig) == [700, 700]
    assert [gpu["job_limit_w"] for gpu in rig.record()["gpus"]] == [300, 300]


def test_it_is_off_by_default(install_fast):
    site = install_fast()
    site.prolog(**ASK)
    assert limits_w(site) == [700, 700]
    site.epilog()
    assert "does not let jobs" in site.record()["warnings"][0]


@pytest.mark.parametrize(
    ("watts", "gres_conf", "more", "reason"),
    [
        ("501", "AutoDetect=nvml", {}, "allows 100 to 500 W, not 501 W"),
        ("0", "AutoDetect=nvml", {}, "allows 100 to 500 W"),
        ("150", "AutoDetect=nvml", {}, "allows 200 to 700 W"),
        ("\x1b[2J`id`", "AutoDetect=nvml", {}, "in whole watts"),
        ("300", "", {}, "not certain"),
        ("300", "AutoDetect=nvml", {"CUDA_MPS_ACTIVE_THREAD_PERCENTAGE": 50}, "to itself"),
        ("300", "AutoDetect=nvml\nName=shard Count=8", {}, "to itself"),
    ],
)
def test_a_request_that_is_refused_changes_nothing(site, watts, gres_conf, more, reason):
    site.describe(gres_conf)
    site.prolog(SLURM_JOB_COMMENT=f"gpuenergy:limit={watts}", **more)
    assert limits_w(site) == [650, 700]
    assert Journal(str(site.world.directory)).read() == []
    site.epilog(**more)
    record = site.record()
    assert (record["complete"], record["warning_codes"]) == (True, ["limit_refused"])
    assert reason in record["warnings"][0]
    assert record["gpus"][0]["job_limit_w"] is None
    assert "`id`" not in json.dumps(record) + site.log()


def test_a_job_cannot_lift_the_sites_cap_on_any_board(site):
    site.world.set_limit(1, 250)
    site.prolog(1, "0,1", **ASK)
    assert limits_w(site) == [650, 250]
    site.epilog(1, "0,1")
    assert "limited to 250 W, and a job may only lower" in site.record()["warnings"][0]


def test_a_limit_that_is_back_is_forgotten(site):
    site.prolog(**ASK)
    site.epilog()
    site.world.set_limit(0, 500)
    site.flush()
    assert limits_w(site)[0] == 500


@pytest.mark.parametrize("restore", [False, True])
@pytest.mark.parametrize("ending", ["epilog", "lost epilog"])
def test_a_cap_that_the_site_sets_during_the_job_stays(install_fast, restore, ending):
    site = install_fast(job_limit_range_w=[200, 700], restore_power_limit=restore)
    site.prolog(SLURM_JOB_COMMENT="gpuenergy:limit=500")
    sleep(3)
    site.world.set_limit(0, 250)
    site.epilog() if ending == "epilog" else lose_epilog(site)
    site.flush()
    assert limits_w(site)[0] == 250
    assert Journal(str(site.world.directory)).read() == []


def limit_command(site, *options):
    environment = {"GPUENERGY_SIMULATE": str(site.world.directory)}
    return CliRunner().invoke(main, ["limit", *options], env=environment).output


@pytest.mark.parametrize("cap_w", [250, 300])
def test_the_limit_command_overrules_a_job(site, cap_w):
    site.prolog(**ASK)
    assert "held by job 1" in limit_command(site)
    limit_command(site, "--gpus", "0", "--set", str(cap_w))
    site.epilog()
    assert limits_w(site)[0] == cap_w


def test_the_limit_command_restores_the_limit_of_a_job_that_has_gone(site):
    site.prolog(**ASK)
    assert "held by job 1" in limit_command(site, "--restore")
    assert limits_w(site)[0] == 300
    site.kill_samplers()
    shutil.rmtree(site.state)
    assert "restored from 300 W to 650 W" in limit_command(site, "--restore")
    assert limits_w(site)[0] == 650


def test_a_job_that_inherits_an_unusual_limit_is_warned(install_fast):
    site = install_fast()
    site.prolog(1)
    site.world.set_limit(0, 220)
    site.epilog(1)
    assert site.record(1)["warnings"] == []
    assert "220 W, and not the usual 700 W" in site.fast_forward(2, 2)["warnings"][0]
    site.set(usual_limit_w=220)
    assert site.fast_forward(3, 2)["warnings"] == []


@pytest.mark.parametrize(
    ("left_w", "then_w", "code"), [(250, 250, "limit_left_lower"), (700, 600, "limit_put_back")]
)
def test_with_no_limit_named_only_a_raise_is_undone(install_fast, left_w, then_w, code):
    site = install_fast(restore_power_limit=True)
    site.world.set_limit(0, 600)
    site.prolog()
    site.world.set_limit(0, left_w)
    site.epilog()
    assert (limits_w(site)[0], site.record()["warning_codes"][-1]) == (then_w, code)


def test_a_mig_instance_gets_none(install_fast):
    site = install_fast(Card(mig_instances=2), job_limit_range_w=[200, 700])
    site.prolog(CUDA_VISIBLE_DEVICES="MIG-000", **ASK)
    assert limits_w(site) == [700]


@pytest.mark.parametrize(("tres", "limit_w"), [("gpu:1", 300), ("shard:1", 650)])
def test_on_a_node_with_shards_slurm_is_asked_what_the_job_has(site, tres, limit_w):
    site.describe("AutoDetect=nvml", "gpu:2,shard:8")
    site.answer_as_slurm(**{f"gres:{tres}": ["N/A"]})
    site.prolog(**ASK)
    assert limits_w(site)[0] == limit_w


def test_it_is_lifted_when_a_neighbour_comes_after_all(site):
    site.prolog(1, **ASK)
    site.prolog(2, CUDA_MPS_ACTIVE_THREAD_PERCENTAGE=50)
    assert limits_w(site)[0] == 650
    site.epilog(1)
    assert site.record(1)["warning_codes"] == ["limit_lifted"]


def lose_epilog(site):
    site.steps.clear()
    site.answer_as_slurm()
    sleep(15)


def lose_epilog_and_sampler(site):
    site.kill_samplers()
    site.answer_as_slurm()
    site.flush()


def damage_job(site):
    site.kill_samplers()
    next(site.state.glob("n1/1.*/job.json")).write_text("{")
    site.flush()


def damage_limit_file(site):
    next(site.world.directory.glob("limits/*.json")).write_text("{")
    site.epilog()


def lose_state_and_journal(site):
    shutil.rmtree(site.world.directory / "limits")
    empty_state(site)


def upgrade_from_release_0_3_0(site):
    site.kill_samplers()
    next(site.world.directory.glob("limits/*.json")).unlink()
    held = json.loads((SAMPLES / "node-limit-v1.json").read_text())
    held |= {"job": next(site.state.glob("n1/1.*")).name, "earlier_w": 650, "boot": boot_id()}
    (path := site.state / "n1" / "limits" / f"{site.world.uuid(0)}.json").parent.mkdir()
    path.write_text(json.dumps(held | {"simulate": str(site.world.directory)}))
    site.flush()
    assert (limits_w(site)[0], path.exists()) == (300, False)
    site.epilog()


def empty_state(site):
    shutil.rmtree(site.state / "n1")
    (site.state / "n1" / "pending").mkdir(parents=True)  # the rig waits on its lock
    sleep(6)


def empty_state_and_lose_sampler(site):
    site.kill_samplers()
    shutil.rmtree(site.state)
    site.epilog()


def empty_state_before_the_next_job_asks(site):
    site.kill_samplers()
    shutil.rmtree(site.state)
    site.prolog(2, **ASK)
    assert limits_w(site)[0] == 300
    site.epilog(2)


def move_state(site):
    site.set(state_dir=str(site.root / "moved"))
    site.epilog()


def move_state_and_lose_sampler(site):
    site.kill_samplers()
    site.set(state_dir=str(site.root / "moved"))
    site.epilog()


def switch_off(site):
    site.config.write_text(site.config.read_text().replace("\njob_limit", "\n# job_limit"))
    site.epilog()


def uninstall(site):
    assert site.cli("uninstall", site.hooks, "--force").returncode == 0


@pytest.mark.parametrize(
    "mishap",
    [
        *(lose_epilog, lose_epilog_and_sampler, damage_job, damage_limit_file),
        *(empty_state, empty_state_and_lose_sampler, empty_state_before_the_next_job_asks),
        *(move_state, move_state_and_lose_sampler, switch_off, uninstall),
        *(lose_state_and_journal, upgrade_from_release_0_3_0),
    ],
)
def test_it_is_always_put_back(site, mishap):
    site.prolog(**ASK)
    sleep(3)
    assert limits_w(site)[0] == 300
    mishap(site)
    assert limits_w(site)[0] == 650


def test_the_next_job_on_the_board_does_not_inherit_it(site):
    site.set(restore_power_limit=True)
    site.prolog(1, **ASK)
    site.prolog(2, SLURM_JOB_COMMENT="gpuenergy:limit=400")
    site.epilog(1)
    assert limits_w(site)[0] == 400
    site.prolog(3)
    site.epilog(3)
    assert site.record(3)["gpus"][0]["power_limit_w"]["start"] == limits_w(site)[0] == 650


def test_a_driver_that_fails_at_the_epilog_is_tried_again(site):
    site.prolog(**ASK)
    site.world.add_fault("lost", gpu=0, start_s=now_s(), end_s=now_s() + 30)
    site.epilog()
    assert "limit_put_back_failed" in site.record()["warning_codes"]
    assert "has not been put back" in site.check(site.hooks)
    sleep(60)
    site.flush()
    assert limits_w(site)[0] == 650


def test_a_limit_that_a_slow_driver_sets_late_is_put_back_too(site, monkeypatch):
    late = []

    def time_out(function, _timeout_s):
        late.append(function)
        raise DriverTimeout("The driver did not answer.")

    with monkeypatch.context() as patch:
        patch.setattr(job_limits, "ask_driver", time_out)
        site.prolog(**ASK)
    late[0]()
    assert limits_w(site)[0] == 300
    site.epilog()
    assert (limits_w(site)[0], site.record()["warning_codes"]) == (650, ["limit_refused"])
