"""CPU and DRAM energy, for a job that has its node alone."""

import pytest

from gpuenergy_magic.system.clock import sleep
from tests.powercap import Powercap

ALL_CPUS = {"SLURM_JOB_CPUS_PER_NODE": "8"}


@pytest.fixture
def powercap(site):
    """Its counters are up to date after every sleep, even one inside the sampler's step."""
    counters, clock_sleep = Powercap(site.world, site.clock), site.clock.sleep

    def sleep_and_catch_up(duration_s):
        clock_sleep(duration_s)
        counters.catch_up()

    site.clock.sleep = sleep_and_catch_up
    return counters


def figures(record):
    return record["cpu_energy_j"], record["dram_energy_j"]


@pytest.mark.parametrize(
    ("duration_s", "environment"),
    [
        (130, ALL_CPUS),
        (1, {"SLURM_JOB_CPUS_PER_NODE": "4(x2),8", "SLURM_NODELIST": "m[1-2],n1"}),
        (1, {"SLURM_JOB_CPUS_PER_NODE": "6", "SLURM_JOB_EXCLUSIVE": "NODE"}),
    ],
)
def test_they_stand_beside_the_gpus_figure(site, powercap, duration_s, environment):
    site.prolog(**environment)
    sleep(duration_s)
    site.epilog()
    record = site.record()
    span_s = record["end"] - record["start"]
    assert figures(record) == pytest.approx((300 * span_s, 30 * span_s), rel=0.01)
    assert record["energy_j"] == pytest.approx(site.true_energy_j(record), rel=0.02)
    assert record["warnings"] == []


@pytest.mark.parametrize("why", ["some CPUs", "oversubscribed", "one before", "one after"])
def test_a_job_that_may_have_company_gets_none(site, powercap, why):
    if why == "oversubscribed":
        site.describe("AutoDetect=nvml", more="PartitionName=main OverSubscribe=FORCE:2")
    if why == "one before":
        site.prolog(2, "1")
    site.prolog(1, SLURM_JOB_CPUS_PER_NODE=7 if why == "some CPUs" else 8)
    if why == "one after":
        site.fast_forward(2, 2, "1")
    sleep(2)
    site.epilog(1)
    assert figures(site.record(1)) == (None, None)


@pytest.mark.parametrize("exclusive", ["NO", "USER", "MCS", None])
def test_a_plain_job_of_slurm_26_05_gets_none(site, powercap, exclusive):
    plain = {"SLURM_JOB_OVERSUBSCRIBE": "NO", "SLURM_JOB_EXCLUSIVE": exclusive}
    site.prolog(SLURM_JOB_CPUS_PER_NODE=1, **plain)
    sleep(2)
    site.epilog()
    assert figures(site.record()) == (None, None)


def test_a_counter_that_may_have_wrapped_unseen_is_unknown(site, powercap):
    site.prolog(**ALL_CPUS)
    sleep(15)
    site.kill_samplers()
    sleep(1000)
    site.epilog()
    record = site.record()
    assert figures(record) == (None, None)
    assert record["warning_codes"] == ["end_unknown", "cpu_unknown"]  # no sampler saw its step
    assert record["complete"]


def test_a_node_with_no_counters_says_nothing_of_them(site):
    site.prolog(**ALL_CPUS)
    site.epilog()
    assert (figures(site.record()), site.record()["warnings"]) == ((None, None), [])


def test_a_socket_that_cannot_be_read_is_not_left_out_in_silence(site, powercap):
    del powercap.zones["intel-rapl:1"]
    (powercap.root / "intel-rapl:1" / "energy_uj").unlink()
    site.prolog(**ALL_CPUS)
    sleep(5)
    site.epilog()
    record = site.record()
    assert (record["cpu_energy_j"], record["warning_codes"]) == (None, ["cpu_unknown"])


@pytest.mark.parametrize("scale", [0.2, 2.0])
def test_the_wait_for_a_late_epilog_does_not_change_them(site, powercap, scale):
    site.prolog(**ALL_CPUS)
    sleep(30)
    site.steps.clear()
    powercap.scale = scale
    sleep(45)
    site.epilog()
    record = site.record()
    span_s = record["end"] - record["start"]
    assert record["warning_codes"] == ["late_epilog"]
    assert figures(record) == pytest.approx((300 * span_s, 30 * span_s), rel=0.05)
