"""A month billed from nothing on a real Slurm, by the commands in the manual."""

import csv
import json
import re
import shlex
import subprocess
import sys
import time
from datetime import datetime
from pathlib import Path

import pytest

from slurm_hooks.reports.selection import month_after
from tests.slurm_hooks.cluster.slurm_versions import SYSTEM
from tests.slurm_hooks.cluster.test_cluster import cluster, running_cluster
from tests.slurm_hooks.reports.test_on_cluster import await_end, command, own_ports

__all__ = ["cluster", "own_ports", "running_cluster"]
pytestmark = [pytest.mark.cluster, pytest.mark.timeout(400)]

MANUAL = (Path(__file__).parents[3] / "docs/guides/cluster.md").read_text(encoding="utf-8")
# Only the command's clock moves, since a test cannot wait for the month to end.
DAYS_LATER = """
import sys, time
from slurm_hooks.cli import main
days, now = int(sys.argv.pop(1)), time.time
time.time = lambda: now() + days * 86400
main()
"""


@pytest.mark.parametrize("running_cluster", [SYSTEM], indirect=True)
def test_a_month_is_billed_by_the_manual(cluster):
    rig, month = cluster.rig, time.strftime("%Y-%m")
    draft, final, close, acknowledge = re.findall(
        "(?m)^gpuenergy-slurm ((?:invoice|close) .*)", MANUAL
    )
    factors = re.search(r"\[factors\][^`]*", MANUAL)[0]
    rig.config.write_text(rig.config.read_text().partition("\n[factors]")[0] + f"\n{factors}")

    def run(line, days=32):
        words = shlex.split(line.replace("2026-12", month).replace("gpu07", "n2"))
        program = [sys.executable, "-c", DAYS_LATER, str(days), *words]
        options = {"cwd": rig.root, "env": cluster.environment, "text": True}
        return subprocess.run(program, stdout=subprocess.PIPE, **options)

    stepped = cluster.submit("--gres=gpu:1 -w n1", "srun ./burn 30; srun ./burn 2")
    dying = cluster.submit("--gres=gpu:1 -w n2", "sleep 8")
    cluster.await_sampling(dying)
    (provisional,) = rig.accounting.glob("running/*.n2.jsonl")
    last_report = provisional.read_bytes()
    await_end(cluster, stepped)
    await_end(cluster, dying)
    (whole,), _ = cluster.records(stepped), cluster.records(dying)
    # The node n2 might as well have died after its last report.
    (lost,) = rig.accounting.glob("jobs/*/*.n2.jsonl")
    lost.rename(rig.root / "late")
    provisional.write_bytes(last_report)

    long, short, rest = json.loads(
        command(cluster, "report", "--job", stepped, "--steps", "--json")
    )
    assert sum(row["energy_j"] for row in (long, short, rest)) == pytest.approx(whole["energy_j"])
    for row in (long, short):
        times = {name: datetime.fromisoformat(row[name]).timestamp() for name in ("start", "end")}
        true_j = cluster.true_energy_j(whole | times)
        assert row["energy_j"] == pytest.approx(true_j, abs=row["uncertainty_j"])
    # This does not rely on our times: the step's energy above idle is that of its 30 s of work.
    assert long["energy_j"] - 75 * long["duration_s"] == pytest.approx(30 * 605, rel=0.02)

    assert "has not ended" in run(draft, days=0).stdout
    done = run(final)
    assert (done.returncode, f"Job {dying} on n2: no record" in done.stdout) == (1, True)
    assert run(close).returncode == run(acknowledge).returncode == 0
    bill = (path := rig.root / f"invoice-{month}.csv").read_text()
    (total,) = csv.DictReader(bill.splitlines())
    rows = {row["job"]: row for row in json.loads(run(f"{final} --by job --json").stdout)}
    assert float(total["gpu_cost"]) == pytest.approx(sum(r["gpu_cost"] for r in rows.values()))
    true_cost = cluster.true_energy_j(whole) / 3.6e6 * 1.3 * 0.25
    assert rows[stepped]["gpu_cost"] == pytest.approx(true_cost, rel=0.01)
    assert "The disk of n2 failed" in path.with_suffix(".html").read_text(encoding="utf-8")

    (rig.root / "late").rename(lost)
    assert (run(final).returncode, path.read_text()) == (0, bill)
    following = month_after(month)
    (late,) = json.loads(run(f"invoice {following} --by job --json", days=64).stdout)
    assert (late["job"], late["used_in"], bool(late["closed"])) == (dying, month, True)
    billed_j = rows[dying]["energy_j"] + late["energy_j"]
    assert billed_j == pytest.approx(cluster.records(dying)[0]["energy_j"])
