"""Closing a month."""

import csv
import itertools
import json
import re
import shutil
import time
from dataclasses import replace
from datetime import datetime
from pathlib import Path

import pytest

from slurm_hooks.reports import billing_commands, ledger, query
from tests.slurm_hooks.reports.records import KWH, NOON, deliver, gpu, record

DAY = 86400
FEBRUARY = NOON + 16.5 * DAY
SAMPLES = Path(__file__).parents[2] / "samples"


@pytest.fixture(autouse=True)
def prices(accounts, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(rates=(), zone="UTC", price=0.5, host_price=None):
        config = tmp_path / "gpuenergy.toml"
        if host_price:
            places = 'version = 1\nstate_dir = "/state"\naccounting_dir = "/records"'
            config.write_text(
                f'{places}\n[factors]\ncurrency = "EUR"\nprice_per_kwh = {host_price}'
            )
        site = {"version": 1, "config": str(config), "time_zone": zone, "rates": rates}
        site["factors"] = {"price_per_kwh": price, "currency": "EUR"}
        (accounts / "site.json").write_text(json.dumps(site))

    write()
    return write


@pytest.fixture
def ran(accounts, slurm):
    """Adds a job to sacct and, unless it is lost, to the records."""

    def add(one, *, lost=False, **changes):
        end = "Unknown" if one.running else int(one.end)
        slurm.add(one.job_id, one.start, **{"End": end, "Account": one.account} | changes)
        if not lost:
            deliver(accounts, one)
        return one

    return add


@pytest.fixture
def bill(run):
    def rows(month, *words, status=0, fields=("used_in", "energy_kwh", "gpu_cost")):
        found = json.loads(run("invoice", month, "--json", *words, status=status).stdout)
        return [tuple(row[name] for name in fields) for row in found]

    return rows


def over_month_end(**changes):
    """It uses 3 kWh on 30 January, 1 kWh on the 31st, and 6 kWh on 1 February."""
    curve = [[0, 0, 0], [DAY, 3 * KWH, 0], [2 * DAY, 4 * KWH, 0], [3 * DAY, 10 * KWH, 0]]
    times = {"start": FEBRUARY - 2 * DAY, "end": FEBRUARY + DAY}
    return record(gpus=[gpu(10 * KWH)], energy_curve=curve, **times | changes)


def test_one_command_writes_a_bill_that_states_its_terms(ran, run):
    ran(record(account="=<b>"), ConsumedEnergyRaw="7200000")
    text = run("invoice", "2026-01").stdout
    page = Path("invoice-2026-01.html").read_text(encoding="utf-8")
    for words in ("0.500 EUR", "2026-01-01 00:00 to 2026-02-01 00:00 (UTC)", "0.5 EUR/kWh"):
        assert words in text
        assert words in page
    assert "=<b>" not in page
    (row,) = csv.DictReader(Path("invoice-2026-01.csv").read_text().splitlines())
    expected = {"account": "'=<b>", "gpu_cost": "0.5", "price_per_kwh": "0.5", "complete": "true"}
    expected |= {"period_end": "2026-02-01T00:00:00+00:00", "consumed_energy_raw_j": "7200000"}
    assert row.items() >= (expected | {"time_zone": "UTC"}).items()


def test_a_job_is_split_by_its_measured_energy(ran, run, bill, prices):
    prices([{"since": "2026-01-31", "price_per_kwh": 2}])
    ran(over_month_end())
    assert bill("2026-01") == [("2026-01", 3, 1.5), ("2026-01", 1, 2)]
    assert "new rates from 2026-01-31" in run("invoice", "2026-01").stdout
    assert bill("2026-02") == [("2026-02", 6, 12)]
    assert bill("2026-03") == []


def test_a_record_with_no_energy_curve_is_split_by_its_mean_power(ran, bill):
    ran(record(start=FEBRUARY - 1800))  # 100 W, and then 300 W
    assert bill("2026-02") + bill("2026-01") == [("2026-02", 0.75, 0.375), ("2026-01", 0.25, 0.125)]
    assert bill("2026-03") == []


def test_a_closed_month_never_changes(accounts, ran, run, slurm, prices, time_zone):
    ran(record())

    def files():
        run("invoice", "2026-01")
        return [Path(f"invoice-2026-01{suffix}").read_bytes() for suffix in (".csv", ".html")]

    first = files()
    ran(record(8))
    prices(price=9, zone="Asia/Tokyo")
    time_zone("WEST+8")
    slurm.set(down=True)
    assert files() == first
    shutil.rmtree(accounts / "jobs")
    (accounts / "closed/.invoice-1.json").write_text("damaged")
    assert files() == first


def test_a_late_record_goes_on_the_next_month_at_its_own_price(accounts, ran, run, bill, prices):
    prices([{"since": "2026-02-01", "price_per_kwh": 2}])
    ran(record(8))
    late = ran(over_month_end(), lost=True)
    assert "Job 7 on n1: no record" in run("invoice", "2026-01", status=1).stdout
    assert (
        "Acknowledged: n1 is down"
        in run("invoice", "2026-01", "--acknowledge", "n1 is down").stdout
    )
    deliver(accounts, late, late)
    assert bill("2026-01", fields=("energy_kwh", "complete")) == [(1, False)]
    assert bill("2026-02") == [("2026-01", 4, 2), ("2026-02", 6, 12)]
    assert bill("2026-03") == []


@pytest.mark.parametrize("reported_kwh", [1, 5])
def test_a_closed_node_that_returns_is_billed_the_difference(
    accounts, ran, run, bill, reported_kwh
):
    final = ran(record(gpus=[gpu(3 * KWH)]), lost=True)
    deliver(accounts, replace(final, running=True, complete=False, energy_j=reported_kwh * KWH))
    run("close", "--node", "n1")
    assert "partly or wholly unknown: 1 job (7)" in run("invoice", "2026-01", status=1).stdout
    assert bill("2026-01", "--acknowledge", "gone")[0][1] == reported_kwh
    deliver(accounts, final)
    assert [row[:2] for row in bill("2026-02")] == [("2026-01", 3 - reported_kwh)]


@pytest.mark.parametrize(
    ("news", "energy_kwh"),
    [
        ({"end": NOON + 1800, "energy_j": KWH}, 1),  # it was last known to run before its report
        ({"end": NOON + 7200, "energy_j": 5 * KWH, "running": True}, 5),
        ({"end": NOON + 7200, "energy_j": None}, 3),
    ],
)
def test_what_a_closed_node_says_later_counts(accounts, run, report, news, energy_kwh):
    deliver(accounts, last := record(gpus=[gpu(3 * KWH)], running=True))
    run("close", "--node", "n1")
    deliver(accounts, replace(last, **{"running": False} | news))
    (job,) = report("--job", 7)
    assert (job["energy_kwh"], job["running"]) == (energy_kwh, "running" in news)


@pytest.mark.parametrize(
    ("words", "refund"), [((), [("2026-01", -2, -1)]), (("--state", "not:NODE_FAIL"), [])]
)
def test_a_refund_is_of_what_was_charged(accounts, ran, run, bill, prices, words, refund):
    final = ran(record(gpus=[gpu(3 * KWH)]), lost=True, State="NODE_FAIL")
    deliver(accounts, replace(final, complete=False, energy_j=5 * KWH))
    bill("2026-01", "--acknowledge", "gone", *words)
    prices(price=9)
    deliver(accounts, final)
    assert bill("2026-02") == refund
    assert bill("2026-03") == []


def test_a_refund_is_shown_to_the_cent(accounts, ran, run):
    final = ran(record(), lost=True)
    deliver(accounts, replace(final, complete=False, energy_j=247.9 * KWH))
    run("invoice", "2026-01", "--acknowledge", "gone")
    deliver(accounts, final)
    assert run("invoice", "2026-02").stdout.count("-123.45 EUR") == 2


def test_a_late_record_is_audited_too(accounts, ran, run):
    ran(record(8))
    late = ran(record(), lost=True)
    run("invoice", "2026-01", "--acknowledge", "n1 is down")
    deliver(accounts, replace(late, end=late.start + 9 * 3600))
    assert "its record lasts 32,400 s" in run("invoice", "2026-02", status=1).stdout


def test_a_job_is_not_left_out_by_a_state_that_will_change(ran, bill):
    ran(over_month_end(running=True), State="RUNNING")
    assert bill("2026-01", "--state", "COMPLETED", status=1) == [("2026-01", 4, 2)]


def test_a_job_on_a_silent_node_keeps_each_of_its_months_open(ran, run):
    ran(record(running=True), State="RUNNING")
    run("invoice", "2026-01", "--acknowledge", "a long job")
    assert "Still running" in run("invoice", "2026-02", status=1).stdout


@pytest.mark.parametrize("zone", ["Asia/Tokyo", "America/Denver"])
@pytest.mark.parametrize("months", [("2026-01", "2026-02"), ("2026-02", "2026-01")])
def test_invoices_meet_after_a_change_of_time_zone(ran, bill, prices, zone, months):
    ran(over_month_end())
    fields = ("energy_kwh", "period_start", "period_end")
    found = {months[0]: bill(months[0], fields=fields)}
    prices(zone=zone)
    found[months[1]] = bill(months[1], fields=fields)
    january, february = found["2026-01"], found["2026-02"]
    assert [sum(row[0] for row in rows) for rows in (january, february)] == pytest.approx([4, 6])
    assert datetime.fromisoformat(january[0][2]) == datetime.fromisoformat(february[0][1])


@pytest.fixture
def quarter(accounts, ran, run):
    """Three closed months, of 4, 6 and 0 kWh. Returns the folder of invoices."""
    ran(over_month_end())
    for month in ("2026-01", "2026-02", "2026-03"):
        run("invoice", month)
    return accounts / ".invoices"


@pytest.mark.parametrize("lost", ["2026-01", "2026-02", "2026-03", "*"])
def test_a_lost_invoice_is_not_billed_again(quarter, run, lost):
    months = [path.stem for path in quarter.glob(f"{lost}.json")]
    for month in months:
        (quarter / f"{month}.json").unlink()
    for asked in ("2026-04", months[0]):
        text = run("invoice", asked, status=1).stdout
        assert sorted(re.findall(r"invoice for (\S+) is gone", text)) == sorted(months)


def test_a_gap_between_invoices_shows_with_no_other_proof(accounts, quarter, run):
    shutil.rmtree(accounts / "closed")
    (quarter / "2026-02.json").unlink()
    assert "invoice for 2026-02 is gone" in run("invoice", "2026-04", status=1).stdout


@pytest.mark.parametrize(("lost", "energy_kwh"), [("2026-01", 4), ("2026-02", 6)])
def test_an_accepted_loss_of_an_invoice_bills_its_energy_once_more(quarter, bill, lost, energy_kwh):
    (quarter / f"{lost}.json").unlink()
    assert sum(row[1] for row in bill("2026-04", "--acknowledge", "no backup")) == energy_kwh
    assert bill("2026-05") == []


def test_a_month_that_is_closed_again_can_be_lost_again(quarter, bill):
    for _ in range(2):
        (quarter / "2026-01.json").unlink()
        bill("2026-01", status=1)
        assert bill("2026-01", "--acknowledge", "no backup") == [("2026-01", 4, 2)]
    assert bill("2026-04") == []


@pytest.mark.parametrize("month", ["2026-01", "2026-03"])
def test_of_two_closings_at_the_same_moment_one_fails(accounts, ran, run, monkeypatch, month):
    def overtaken(*arguments):
        monkeypatch.setattr(ledger, "store_invoice", store_invoice)
        run("invoice", "2026-01")
        store_invoice(*arguments)

    ran(record())
    store_invoice = ledger.store_invoice
    monkeypatch.setattr(ledger, "store_invoice", overtaken)
    assert "Someone else has just" in run("invoice", month, status=1).stderr
    assert [path.name for path in (accounts / ".invoices").iterdir()] == ["2026-01.json"]
    run("invoice", "2026-02")


@pytest.mark.parametrize("writes", [0, 1])
def test_a_closing_that_was_killed_can_be_run_again(accounts, ran, run, bill, monkeypatch, writes):
    def killed(*arguments):
        if next(count) == writes:
            raise SystemExit(137)
        add_file(*arguments)

    ran(record())
    add_file, count = ledger.add_file, itertools.count()
    monkeypatch.setattr(ledger, "add_file", killed)
    run("invoice", "2026-01", status=137)
    assert bill("2026-01", fields=("energy_kwh", "complete")) == [(1, True)]
    (accounts / ".invoices/2026-01.json").unlink()
    assert "invoice for 2026-01 is gone" in run("invoice", "2026-02", status=1).stdout


def test_an_invoice_that_could_not_be_written_is_not_called_lost(accounts, ran, run, tmp_path):
    ran(record())
    (accounts / ".invoices").symlink_to(tmp_path / "elsewhere")
    assert "Cannot write" in run("invoice", "2026-01", status=1).stderr
    (accounts / ".invoices").unlink()
    run("invoice", "2026-01")


@pytest.mark.parametrize("month", ["2026-01", "2026-03"])
def test_only_one_of_two_administrators_closes(accounts, ran, run, monkeypatch, month):
    def overtaken(*arguments):
        (accounts / ".invoices").mkdir()
        shutil.copy(SAMPLES / "invoice-1.json", accounts / ".invoices/2026-01.json")
        return make_invoice(*arguments)

    ran(record())
    make_invoice = billing_commands.make_invoice
    monkeypatch.setattr(billing_commands, "make_invoice", overtaken)
    assert "Someone else has just" in run("invoice", month, status=1).stderr
    assert [path.name for path in (accounts / ".invoices").iterdir()] == ["2026-01.json"]


def test_a_running_job_is_billed_once(accounts, ran, run, slurm, bill):
    final = over_month_end()
    ran(replace(final, running=True, complete=False))
    assert "Still running" in run("invoice", "2026-01", status=1).stdout
    assert bill("2026-01", "--acknowledge", "a long job") == [("2026-01", 4, 2)]
    slurm.set(rows=[])
    ran(final)
    assert bill("2026-02") == [("2026-02", 6, 3)]


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("no price", "has no price"),
        ("no price", "kWh, of unknown cost"),
        ("typo", "site.json cannot be used"),
        ("stale price", "must have the same prices"),
        ("doubtful", "Another GPU than the job's"),
        ("mixed", "Another GPU than the job's"),
        ("unknown", "wholly unknown"),
        ("down", "Connection refused"),
        ("hidden", "only to an operator"),
        ("damaged", "Skipped"),
        ("early", "has not ended"),
    ],
)
def test_what_keeps_a_month_open(accounts, ran, run, slurm, prices, monkeypatch, fault, words):
    ran(record())
    {
        "no price": lambda: prices(price=None),
        "typo": lambda: prices(price="0,5"),
        "stale price": lambda: prices(host_price=0.4),
        "doubtful": lambda: ran(record(8, gpus=[gpu(KWH, mapping_doubtful=True)])),
        "mixed": lambda: ran(record(8, gpus=[gpu(), gpu(name="T4", mapping_doubtful=True)])),
        "unknown": lambda: ran(record(8, gpus=[])),
        "down": lambda: slurm.set(down=True),
        "hidden": lambda: deliver(accounts, record(8)),
        "damaged": lambda: (accounts / "a.jsonl.gz").write_bytes(b"damaged"),
        "early": lambda: monkeypatch.setattr(query, "wall_s", lambda: FEBRUARY - DAY),
    }[fault]()
    text = run("invoice", "2026-01", status=1).stdout
    assert (text[:13], words in text) == ("Draft invoice", True)
    assert not (accounts / ".invoices").exists()
    is_loss = fault not in ("no price", "typo", "stale price", "early")
    run("invoice", "2026-01", "--acknowledge", "known", status=int(not is_loss))
    assert (accounts / ".invoices").exists() == is_loss


def test_a_draft_closes_nothing_and_months_close_in_order(ran, run, bill):
    ran(record())
    assert bill("2026-01", "--draft", fields=("energy_kwh", "closed")) == [(1, None)]
    ran(record(8))
    assert bill("2026-01") == [("2026-01", 2, 1)]
    assert "Months close in order" in run("invoice", "2026-03", status=1).stdout
    assert "not a month" in run("invoice", "2026-13", status=2).stderr


def test_attempts_that_are_left_out_never_come_back(ran, run, bill):
    ran(record(), State="NODE_FAIL")
    ran(record(attempt=1, start=NOON + DAY, gpus=[gpu(2 * KWH)]), QOS="high")
    ran(record(8), lost=True, State="NODE_FAIL")
    assert "not:NODE_FAIL" in run("invoice", "2026-01", "--state", "NODE_FAIL", status=2).stderr
    assert "Left out: 1.00 kWh" in run("invoice", "2026-01", "--state", "not:NODE_FAIL").stdout
    assert bill("2026-01", "--by", "qos", fields=("qos", "energy_kwh")) == [("high", 2)]
    assert bill("2026-02") == []


def test_the_rest_of_an_attempt_that_was_left_out_is_not_billed(ran, bill):
    ran(over_month_end(), State="NODE_FAIL")
    assert bill("2026-01", "--state", "not:NODE_FAIL") + bill("2026-02") == []


@pytest.mark.parametrize("down", [False, True])
def test_an_invoice_names_the_jobs_that_it_could_not_leave_out(accounts, slurm, run, down):
    deliver(accounts, record())
    slurm.set(down=down)
    text = run("invoice", "2026-01", "--state", "not:NODE_FAIL", "--acknowledge", "known").stdout
    assert "Billed despite --state, since sacct gave no state: 1 job (7)" in text


@pytest.mark.parametrize(("job_s", "billed_kwh"), [(DAY, [3, 0]), (2.5 * DAY, [4, 3]), (0, [4, 6])])
def test_a_record_that_outlasts_its_job_is_billed_until_the_job_ended(
    ran, bill, slurm, job_s, billed_kwh
):
    late = over_month_end()
    ran(late, End=int(late.start + job_s))
    bill("2026-01", status=1)
    months = [bill("2026-01", "--acknowledge", "a late epilog"), bill("2026-02")]
    assert [sum(row[1] for row in rows) for rows in months] == billed_kwh
    slurm.set(rows=[])
    assert bill("2026-03") == []


def test_a_job_across_a_step_of_the_clock_is_billed_whole(ran, bill):
    stepped = record(warnings=["The clock was moved."], warning_codes=["clock_stepped"])
    ran(stepped, End=int(NOON + 600))
    assert bill("2026-01", "--acknowledge", "the clock was set") == [("2026-01", 1, 0.5)]


@pytest.mark.parametrize("second_start_s", [0, DAY])  # Slurm's versions differ in this
def test_a_job_that_gives_a_node_back_is_one_attempt(accounts, slurm, bill, second_start_s):
    kept = over_month_end(node_count=2)
    deliver(accounts, kept, record(node="n2", node_count=2, start=kept.start, end=kept.start + DAY))
    both = {"NodeList": "n[1-2]", "AllocTRES": "gres/gpu=2"}
    slurm.add(start=kept.start, End=int(kept.start + DAY), State="RESIZING", **both)
    slurm.add(start=kept.start + second_start_s, End=int(kept.end))
    assert bill("2026-01", "--state", "COMPLETED") == [("2026-01", 5, 2.5)]
    assert bill("2026-02") == [("2026-02", 6, 3)]


@pytest.mark.parametrize("key", ["job", "node"])
def test_two_clusters_have_a_row_each_for_one_name(ran, bill, key):
    ran(record())
    ran(record(cluster="east", gpus=[gpu(2 * KWH)]), Cluster="east")
    rows = bill("2026-01", "--by", key, fields=("cluster", "energy_kwh"))
    assert rows == [("east", 2), ("lab", 1)]


def test_a_zone_that_the_c_library_lacks_is_not_taken_for_utc(ran, run, prices, monkeypatch):
    ran(record())
    prices(zone="Asia/Tokyo")
    monkeypatch.setenv("TZDIR", str(Path.cwd()))
    assert "knows no time_zone 'Asia/Tokyo'" in run("invoice", "2026-01", status=1).stdout


def test_the_reader_s_time_zone_moves_no_job(ran, bill, prices, time_zone):
    prices(zone="")
    ran(record(start=FEBRUARY - 4000))
    found = []
    for zone in ("EAST-13", "WEST+11"):
        time_zone(zone)
        found.append(bill("2026-01", "--draft", fields=("energy_kwh", "time_zone")))
    assert found[0] == found[1]


@pytest.mark.parametrize("simulated", [False, True])
def test_an_invoice_says_whether_it_is_simulated(ran, run, simulated):
    ran(record(simulated=simulated))
    assert run("invoice", "2026-01").stdout.startswith("SIMULATED") == simulated


def test_invoices_are_as_private_as_the_records(accounts, ran, run):
    ran(record())
    (accounts / "jobs").chmod(0o750)
    run("invoice", "2026-01")
    assert (accounts / ".invoices").stat().st_mode & 0o777 == 0o750


@pytest.mark.parametrize(
    "name",
    [
        "node-state-0.1.0/records-of-the-tallies.jsonl",
        "job-record-v1.jsonl",
        "0.3.0/job-record.jsonl",
    ],
)
def test_records_of_earlier_releases_are_billed(accounts, slurm, bill, monkeypatch, name):
    shutil.copy(SAMPLES / name, accounts)
    old = [json.loads(line) for line in (SAMPLES / name).read_text().splitlines()]
    for one in old:
        slurm.add(one["job_id"], one["start"], End=int(one["end"]), Cluster=one["cluster"])
    monkeypatch.setattr(query, "wall_s", lambda: old[0]["end"] + 40 * DAY)
    month = time.strftime("%Y-%m", time.gmtime(old[0]["end"]))
    rows = bill(month, "--acknowledge", "some were cut short")
    assert sum(row[2] for row in rows) == pytest.approx(sum(r["energy_j"] for r in old) / KWH / 2)


def test_a_stored_invoice_opens_and_a_newer_one_is_refused(accounts, run, bill):
    (path := accounts / ".invoices/2026-01.json").parent.mkdir()
    shutil.copy(SAMPLES / "invoice-1.json", path)
    assert bill("2026-01") == [("2026-01", 4, 2)]
    path.write_text(path.read_text().replace('"version":1', '"version":2'))
    assert "newer release" in run("invoice", "2026-02", status=1).stderr
