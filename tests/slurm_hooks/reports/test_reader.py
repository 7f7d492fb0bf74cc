import bz2
import gzip
import json
import lzma
import os
import subprocess
import sys
from dataclasses import fields

import pytest

from slurm_hooks.records.job_record import GpuRecord, Record
from slurm_hooks.reports import record_files
from tests.slurm_hooks.reports.records import KWH, deliver, line, record

VIEWS = [("--job", 7), (), ("--by", "user", "--no-sacct")]

pytestmark = pytest.mark.usefixtures("vouched")


def energy_and_notes(run, arguments):
    result = run("report", "--json", *arguments)
    return sum(row["energy_kwh"] for row in json.loads(result.stdout)), result.stderr


@pytest.mark.parametrize("arguments", VIEWS)
@pytest.mark.parametrize(
    ("bad", "reason"),
    [
        (line(record(7, "n9"))[:200] + b"\n", "torn"),
        (line(record(7, "n9"))[:200], "torn"),
        (b"\0" * 50, "torn"),
        (b"\xff\xfe\x1b[2J\n", "torn"),
        (b'{"x":' + b"[" * 100_000 + b"\n", "torn"),
        (b'{"job_id": 7, "energy_j": 1}\n', "not a job's record"),
        (b"[1, 2]\n", "not a job's record"),
        (line(record(7, "n9", version=2)), "version 2, which needs a newer gpuenergy"),
        (line(record(7, "n9", energy_j="much")), "`$.energy_j`"),
        (line(record(7, "n9", energy_j=-1.0)), "`$.energy_j`"),
        (line(record(7, "n9", end=1e300)), "`$.end`"),
    ],
    ids=range(11),
)
def test_a_bad_line_is_reported_and_harms_no_other(accounts, run, arguments, bad, reason):
    path = deliver(accounts, record(node_count=2))
    path.write_bytes(path.read_bytes() + bad + line(record(7, "n2", node_count=2)))
    energy_kwh, notes = energy_and_notes(run, arguments)
    assert energy_kwh == 2
    (note,) = notes.splitlines()
    assert f"{path}, line 2" in note
    assert reason in note


def test_a_record_damaged_in_its_detail_is_reported(accounts, run):
    deliver(accounts, record(), record(8, warnings=3))
    energy_kwh, notes = energy_and_notes(run, ())
    assert energy_kwh == 1
    assert "line 2: a damaged record" in notes


def test_files_as_editors_save_them(accounts, run):
    path = deliver(accounts, record(1), record(2))
    text = path.read_text().replace("\n", "\r\n\r\n").rstrip()
    path.write_bytes(text.encode("utf-8-sig"))
    assert energy_and_notes(run, ()) == (2, "")


def test_fields_that_a_later_release_adds_are_passed_over(accounts, run):
    path = deliver(accounts, record())
    path.write_text(json.dumps(json.loads(path.read_text()) | {"qos": "high"}))
    assert energy_and_notes(run, ()) == (1, "")


@pytest.mark.parametrize("arguments", VIEWS)
@pytest.mark.parametrize(
    ("suffix", "module"), [(".gz", gzip), (".bz2", bz2), (".xz", lzma), ("-20260201.gz", gzip)]
)
def test_compressed_files_beside_late_records(accounts, run, arguments, suffix, module):
    first = record()
    path = deliver(accounts, first)
    path.with_name(path.name + suffix).write_bytes(module.compress(path.read_bytes()))
    path.write_bytes(line(record(attempt=1, start=first.end)))
    assert energy_and_notes(run, arguments) == (2, "")


@pytest.mark.parametrize("arguments", VIEWS)
def test_unreadable_files_are_each_reported(accounts, run, arguments):
    folder = deliver(accounts, record()).parent
    whole = gzip.compress(b"\n" * 1000)
    contents = {"a.jsonl.zst": b"(\xb5/\xfd", "b.tar.gz": whole, "c.jsonl.gz": whole[:-12]}
    contents |= {"d.jsonl.gz": b"plain", "e.jsonl.xz": b"plain" * 9, "f.jsonl.bz2": b"plain"}
    contents |= {"g.jsonl.gz": whole[:10] + b"\xff" * 20}
    for name, content in contents.items():
        (folder / name).write_bytes(content)
    os.mkfifo(folder / "pipe.jsonl")
    (folder / "link.jsonl").symlink_to("nowhere")
    energy_kwh, notes = energy_and_notes(run, arguments)
    assert energy_kwh == 1
    assert [name for name in (*contents, "pipe.jsonl", "link.jsonl") if name not in notes] == []


def test_archives_are_read_but_unfinished_writes_and_snapshots_are_not(accounts, run, tmp_path):
    (tmp_path / "old").mkdir()
    (tmp_path / "old" / "all [2025]*.jsonl").write_bytes(line(record()))
    (accounts / "archive").symlink_to(tmp_path / "old")
    (accounts / "loop").symlink_to(accounts)
    (accounts / ".draft.jsonl").write_text("{")
    deliver(accounts / ".snapshot", record(7, "n2"))
    assert [energy_and_notes(run, arguments) for arguments in VIEWS] == [(1, "")] * 3


def test_one_job_costs_only_its_own_folder(accounts, run):
    deliver(accounts, record())
    deliver(accounts, record(10_007)).write_text("torn")
    assert energy_and_notes(run, ("--job", 7)) == (1, "")


def test_a_job_that_ends_during_the_report_is_not_missed(accounts):
    running = deliver(accounts, record(running=True))
    skipped = record_files.Skipped()
    folders = record_files.record_folders(accounts, skipped, None, False)
    first = next(folders)
    final = deliver(accounts, record())
    running.unlink()
    assert [path for _, _, path, _ in first.lines(skipped)] == [str(running)]
    assert list(record_files.read_lines(first.files, skipped)) == []
    assert ([folder.files for folder in folders], skipped.count) == ([[str(final)]], 0)


def test_many_bad_lines_are_counted(accounts, run):
    (accounts / "noise.jsonl").write_text("noise\n" * 500)
    notes = run("report", "--by", "user", "--no-sacct").stderr.splitlines()
    assert (len(notes), notes[-1]) == (21, "gpuenergy: Skipped 480 more lines or files.")


@pytest.mark.parametrize(
    ("brief", "full"), [(record_files.Brief, Record), (record_files.BriefGpu, GpuRecord)]
)
def test_the_quick_form_names_only_fields_of_the_record(brief, full):
    assert set(brief.__struct_fields__) <= {field.name for field in fields(full)}


def test_one_job_is_reported_without_the_notebook_stack(accounts):
    deliver(accounts, record())
    program = (
        "import sys, slurm_hooks\n"
        "assert not [name for name in sys.modules if name.startswith(('slurm_hooks.', 'gpuen'))]\n"
        "from slurm_hooks.cli import main\n"
        "main(sys.argv[1:], standalone_mode=False)\n"
        "assert not {'IPython', 'plotly'} & set(sys.modules)"
    )
    arguments = ["report", "--accounting-dir", accounts, "--job", "7", "--json"]
    output = subprocess.check_output([sys.executable, "-c", program, *arguments])
    assert json.loads(output)[0]["energy_j"] == KWH


@pytest.mark.parametrize(
    ("name", "content", "complete"),
    [
        ("a.jsonl", b'{"format":"gpuenergy-job","ver\nforeign\n{}\n', True),
        ("README", b"", True),
        ("a.jsonl", line(record(8, version=2)), False),
        ("a.jsonl.zst", b"", False),
        ("a.jsonl.gz", b"damaged", False),
        ("0.tar.gz", b"", False),
        ("a.jsonl", line(record(8))[:100] + b"\0" * 4096 + line(record(9))[100:], False),
    ],
    ids=range(7),
)
def test_lost_records_make_totals_lower_bounds(accounts, report, run, name, content, complete):
    deliver(accounts, record())
    (accounts / name).write_bytes(content)
    assert report("--by", "user")[0]["complete"] == complete
    assert run("report").stdout.startswith("GPU energy by job: 1.0") == complete
    assert report()[0]["complete"]


def test_a_loss_in_a_jobs_own_folder_makes_it_a_lower_bound(accounts, report):
    deliver(accounts, record(10_007))
    deliver(accounts, record()).with_name("later.jsonl.gz").write_bytes(b"damaged")
    assert [job["complete"] for job in (*report(), *report("--job", 7))] == [False, True, False]


@pytest.mark.parametrize("arguments", VIEWS)
def test_records_that_cannot_be_read_are_not_called_no_jobs(accounts, run, arguments):
    deliver(accounts, record()).write_bytes(line(record(version=2)))
    done = run("report", *arguments, status=1)
    assert (done.stdout, "newer gpuenergy" in done.stderr) == ("", True)
