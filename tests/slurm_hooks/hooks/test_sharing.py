"""Two jobs on one board: neighbours on shards, MPS or MIG, or a job whose epilog is late."""

import pytest

from gpuenergy_magic.meters.simulated.cards import Card
from tests.slurm_hooks.rig import wait_for


def overlap(rig, first=None, second=None):
    """Job 2 comes and works while job 1 still holds the board."""
    rig.prolog(1, **first or {})
    rig.work(0.5)
    rig.prolog(2, **second or {})
    rig.work(1.0, above_idle_w=600)
    rig.epilog(1, **first or {})
    rig.epilog(2, **second or {})
    wait_for(lambda: not rig.leftovers())
    return rig.record(1), rig.record(2)


def check_halves(rig, one, two):
    board_j = rig.true_energy_j({"start": one["start"], "end": two["end"]})
    both_j = rig.true_energy_j({"start": two["start"], "end": one["end"]})
    assert 0.95 * board_j < one["energy_j"] + two["energy_j"] <= board_j
    assert two["energy_j"] == pytest.approx(rig.true_energy_j(two) - both_j / 2, rel=0.05)
    for record in (one, two):
        assert record["complete"]
        assert record["gpus"][0]["shared"]
        assert "estimate" in record["gpus"][0]["warnings"][0]


def test_shards_divide_the_board(rig):
    rig.describe("AutoDetect=nvml", gres="gpu:2,shard:8")
    check_halves(rig, *overlap(rig))


def test_mps_divides_the_board(rig):
    half = {"CUDA_MPS_ACTIVE_THREAD_PERCENTAGE": 50}
    check_halves(rig, *overlap(rig, half, half))


def test_mig_instances_divide_their_board(install):
    rig = install(Card(mig_instances=2))
    first, second = ({"gpus": n, "CUDA_VISIBLE_DEVICES": f"MIG-{n}00"} for n in "01")
    check_halves(rig, *overlap(rig, first, second))


@pytest.mark.parametrize("evidence", ["whole GPUs", "squeue", "none"])
def test_a_late_epilog_is_not_charged_for_the_next_job(rig, evidence):
    if evidence == "squeue":
        rig.describe("AutoDetect=nvml", gres="gpu:2,shard:8")
        rig.answer_as_slurm(RUNNING=[2], COMPLETING=[1])
    elif evidence == "none":
        (rig.root / "slurm.conf").unlink()
    one, two = overlap(rig)
    own_j = rig.true_energy_j({"start": one["start"], "end": two["start"]})
    assert 0.9 * own_j < one["energy_j"] < 1.02 * own_j
    assert two["energy_j"] == pytest.approx(rig.true_energy_j(two), rel=0.04)
    assert two["gpus"][0]["shared"] == one["complete"] == (evidence == "none")


def test_a_changed_limit_is_recorded_and_by_default_left(rig):
    rig.prolog()
    rig.world.set_limit(0, 300)
    rig.epilog()
    limit = rig.record()["gpus"][0]["power_limit_w"]
    assert (limit["start"], limit["end"], limit["default"]) == (700, 300, 700)
    assert [change["enforced_w"] for change in limit["changes"]] == [300]
    rig.world.refresh()
    assert rig.world.requested_limits_w[0] == 300


def test_the_last_job_to_leave_puts_the_sites_limit_back(install):
    rig = install(restore_power_limit=True)
    rig.describe("AutoDetect=nvml", gres="gpu:2,shard:8")
    rig.world.set_limit(0, 600)
    rig.prolog(1)
    rig.world.set_limit(0, 300)
    rig.prolog(2)
    for job, limit_w, said in ((1, 300, "another job holds"), (2, 600, "put back to 600 W")):
        rig.epilog(job)
        rig.world.refresh()
        assert rig.world.requested_limits_w[0] == limit_w
        assert said in rig.record(job)["warnings"][0]


def test_the_next_job_puts_back_a_limit_that_a_late_epilog_could_not(install):
    rig = install(restore_power_limit=True)
    rig.prolog(1)
    rig.world.set_limit(0, 250)
    rig.prolog(2)
    rig.epilog(1)
    rig.epilog(2)
    rig.world.refresh()
    assert rig.world.requested_limits_w[0] == 700
    assert "put back to 700 W" in rig.record(2)["warnings"][0]
