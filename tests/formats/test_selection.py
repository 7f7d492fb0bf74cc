import pytest

import gpuenergy_magic as ge
from gpuenergy_magic.errors import GpuEnergyError
from tests.formats.logs.made_up import HEADER, query_rows, stamp, text

LOG = text(HEADER, *query_rows())
WINDOWS = [(4.0, 6.0, "=train, fast"), (0.0, 2.5, "load"), (5.0, 10.0, "")]


def spans(m):
    return [(phase.start_s, phase.end_s, phase.label) for phase in m.phases]


@pytest.mark.parametrize(
    "content",
    [
        'start_s,end_s,label,note\n4,6,"=train, fast",x\n0,2.5,load\n5,10\n',
        "\ufeffRun 3\r\nLabel;End (s);Start (s)\r\n=train, fast;6;4\r\nload;2,5;0\r\n;;\r\n;10;5",
    ],
)
def test_a_phase_for_each_row_in_order(read, tmp_path, content):
    (path := tmp_path / "windows.csv").write_bytes(content.encode())
    m = read(LOG, windows=path)
    assert spans(m) == WINDOWS
    assert m.phases[0].energy_j == pytest.approx(520.5, rel=0.002)
    assert m.energy_j == pytest.approx(1402.5, rel=0.002)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("start_s,end_s\n9,10.5\n", "outside.*0 to 10 s"),
        ("start_s,end_s\n-1,2\n", "outside"),
        ("start_s,end_s\n1,2\n3,2\n", "line 3.*not after"),
        ("start_s,end_s\n1,nan\n", "line 2.*numbers"),
        ("start_s,end_s\n1,5,2,5\n", "more cells"),
        ("start_s,end_s\n", "no windows"),
        ('start_s,end_s,label\n1,2,"load\n2,3,train\n3,4,eval\n', "line 2: a quote"),
        ('start_s,end_s,label\n1,2,a\n2,3,"b', "line 3: a quote"),
        ('label,start_s,end_s\n"a,1,2\nb,2,3\nc",3,4\n', "line 2: a quote"),
        ("1,2\n", "needs a header"),
    ],
)
def test_bad_windows(read, tmp_path, content, cause):
    (path := tmp_path / "windows.csv").write_text(content)
    with pytest.raises(GpuEnergyError, match=cause):
        read(LOG, windows=path)


@pytest.mark.parametrize("option", ["windows", "requests"])
def test_names_with_accents_are_never_garbled(read, tmp_path, option):
    header = "start_s,first_token_s,end_s,input_tokens,output_tokens,label"
    content, path = text(header, "1,1,2,5,5,côté", "3,3,4,5,5,cête\ufffd"), tmp_path / "table.csv"
    for encoding in ("utf-8", "utf-16"):
        path.write_text(content, encoding)
        m = read(LOG, **{option: path})
        labels = [one.extra["label"] for one in m.requests] or list(m.by_label)
        assert labels == ["côté", "cête\ufffd"]
    path.write_text(content, "cp1252", errors="ignore")
    with pytest.raises(GpuEnergyError, match=r"table\.csv is not UTF-8"):
        read(LOG, **{option: path})


@pytest.mark.parametrize("windows", [[(1,)], [("a", "b")], (1, 2), 5, [(1, 2, "a", "b")]])
def test_bad_lists_of_windows(read, windows):
    with pytest.raises(GpuEnergyError, match="Window 1"):
        read(LOG, windows=windows)


@pytest.fixture
def original(read):
    """Two simulated GPUs behind a 1 s mean, which a second correction would distort."""
    rows = [
        f"{stamp(i / 10)}, GPU-{gpu}0, Simulated H100, {100 + 20 * gpu * min(max(i - 30, 0), 10)}"
        for i in range(101)
        for gpu in (1, 2)
    ]
    log = text("timestamp, uuid, name, power.draw [W]", *rows)
    return read(log, windows=[(0, 3, "=idle"), (3, 10, "a,\nb")])


@pytest.fixture(params=["m.json", "m.csv"])
def path(request, original, tmp_path):
    original.save(tmp_path / request.param)
    return tmp_path / request.param


def test_our_own_files_come_back_as_they_were(original, path):
    m = ge.load(path)
    assert (m.simulated, m.complete, spans(m)) == (True, True, spans(original))
    for again, first in zip((m, *m.phases), (original, *original.phases), strict=True):
        assert again.energy_j == pytest.approx(first.energy_j, rel=1e-5)
    assert m.uncertainty_j == pytest.approx(original.uncertainty_j)
    with pytest.raises(GpuEnergyError, match="corrected already"):
        ge.load(path, gpu_name="K20")


def test_new_windows_on_our_own_files(original, path):
    m = ge.load(path, windows=[(3.5, 4.5, "hot")])
    assert (m.simulated, spans(m)) == (True, [(3.5, 4.5, "hot")])
    assert m.energy_j == pytest.approx(original.energy_j, rel=1e-5)
    assert abs(m.phases[0].energy_j - 800) < m.phases[0].uncertainty_j
    with pytest.raises(GpuEnergyError, match="outside"):
        ge.load(path, windows=[(3, 11)])


def test_one_gpu_of_our_own_files(original, path):
    m = ge.load(path, gpus="GPU-20")
    assert m.energy_j == pytest.approx(original.gpus[1].energy_j, rel=1e-5)
    assert m.phases[1].energy_j == pytest.approx(original.phases[1].gpus[1].energy_j, rel=1e-5)


def test_saved_json_may_be_one_long_line(read, tmp_path):
    label = "x" * 2_000_000
    read(LOG, windows=[(0, 1, label)]).save(tmp_path / "m.json")
    assert ge.load(tmp_path / "m.json").phases[0].label == label
