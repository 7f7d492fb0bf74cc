import pytest

from gpuenergy_magic.devices.protocol import Board
from slurm_hooks.site.config import Config
from slurm_hooks.site.gpu_mapping import resolve
from slurm_hooks.site.slurm_conf import GresLayout, SlurmConf, expand

# NVML's order is not that of the minor numbers.
BOARDS = [Board(f"GPU-{i}a", "H100", f"0000:0{i}", i, m, [], i) for i, m in enumerate([2, 0, 7, 5])]
MIG = [Board("GPU-0a", "H100", "0000:00", 0, 0, ["MIG-1", "MIG-2"]), *BOARDS[1:]]


@pytest.fixture
def layout(tmp_path):
    def read(gres, cgroup="ConstrainDevices=yes", slurm="NodeName=n1 Gres=gpu:4"):
        for name, text in (("gres", gres), ("cgroup", cgroup), ("slurm", slurm)):
            (tmp_path / f"{name}.conf").write_text(text)
        return GresLayout(SlurmConf(str(tmp_path / "slurm.conf")), "n1")

    return read


def found(layout, numbers, visible="", boards=BOARDS, explicit=None):
    gpus, missing = resolve(numbers.split(","), visible.split(), boards, layout, explicit)
    return [(gpu.uuid, gpu.method, bool(gpu.ambiguity)) for gpu in gpus] + [None] * len(missing)


@pytest.mark.parametrize(
    ("gres", "number", "expected"),
    [
        ("AutoDetect=nvml", "1", ("GPU-1a", "nvml", False)),
        ("AutoDetect=nvml\nName=gpu File=/dev/nvidia[7,5,2,0]", "0", ("GPU-0a", "nvml", False)),
        ("Name=gpu File=/dev/nvidia[0,2,5,7]", "2", ("GPU-3a", "minor", False)),
        ("Name=gpu File=/dev/nvidia7\nName=gpu File=/dev/nvidia0", "0", ("GPU-2a", "minor", False)),
        (
            "\ufeffAutoDetect=nvml\r\nNodeName=n2 Name=gpu File=/dev/nvidia0\r\n"
            'nodename=n[0-1] autodetect=off \\\r\n name=gpu file="/dev/nvidia5" # not nvidia0\r\n',
            "0",
            ("GPU-3a", "minor", False),
        ),
        (
            "Name=gpu MultipleFiles=/dev/nvidia7,/dev/nvidia-caps/nvidia-cap2\n" * 2,
            "1",
            ("GPU-2a", "minor", False),
        ),
        ("", "1", ("GPU-1a", "assumed", True)),
        ("Name=gpu File=/dev/nvidia1", "0", None),
        ("AutoDetect=nvml", "4", None),
        ("AutoDetect=nvidia", "0", ("GPU-1a", "minor", False)),
        ("AutoDetect=full", "0", ("GPU-0a", "nvml", True)),
    ],
)
def test_a_number_is_a_position_in_the_nodes_list(layout, gres, number, expected):
    assert found(layout(gres), number) == [expected]


def node(*cards):
    """Boards in NVML's order, from their names and minor numbers."""
    return [Board(f"nvidia{m}", name, "", i, m, [], i) for i, (name, m) in enumerate(cards)]


A100, V100, DISPLAY = "NVIDIA A100-SXM4-80GB", "Tesla V100", "Quadro P400"
FOUR = node(*((A100, minor) for minor in range(4)))
WITH_DISPLAY = node((DISPLAY, 0), (A100, 1), (A100, 2))
MIXED = node((V100, 0), (V100, 1), (A100, 2), (A100, 3))
TYPED = "Name=gpu Type=v100 File=/dev/nvidia[0-1]\nName=gpu Type=A100 File=/dev/nvidia[2-3]"
NVML = "AutoDetect=nvml"


@pytest.mark.parametrize(
    ("gres_conf", "gres", "boards", "first"),
    [
        (f"{NVML}\nName=gpu File=/dev/nvidia[1-3]", "gpu:3", FOUR, "nvidia1"),
        (NVML, "gpu:a100:2(S:0,1)", WITH_DISPLAY, "nvidia1"),
        (NVML, "gpu:a100:2,gpu:v100:2", MIXED, "nvidia0"),
        (NVML, "gpu:a10:1,gpu:a100:1", node((DISPLAY, 0), (A100, 1), ("A10", 2)), "nvidia1"),
        ("AutoDetect=full", "gpu:4", FOUR, "nvidia0"),
        ("AutoDetect=nvidia", "gpu:4", node(*((A100, m) for m in (2, 3, 0, 1))), "nvidia0"),
        (TYPED, "gpu:a100:2,gpu:v100:2", MIXED, "nvidia2"),
        (TYPED, "gpu:4", MIXED, "nvidia0"),
        # These leave a doubt.
        (NVML, "gpu:2", WITH_DISPLAY, None),
        (NVML, "gpu:3", FOUR, None),
        (NVML, "gpu:4", FOUR[:3], None),
        (NVML, "", WITH_DISPLAY, None),
        (f"{NVML}\nName=gpu File=/dev/nvidia[2-5]", "gpu:4", MIXED[:3], None),
        ("AutoDetect=nvidia", "gpu:2", node((A100, None), (V100, 1)), None),
        (TYPED, "", MIXED, None),
        (TYPED, "gpu:h100:2,gpu:v100:2", MIXED, None),
    ],
)
def test_slurms_first_gpu_is_right_or_doubtful(layout, gres_conf, gres, boards, first):
    files = layout(gres_conf, slurm=f"NodeName=n1 Gres={gres}")
    ((uuid, _, doubtful),) = found(files, "0", boards=boards)
    assert (None if doubtful else uuid) == first


def test_an_include_may_name_the_cluster(layout, tmp_path):
    (tmp_path / "lab.conf").write_text("NodeName=n1 Gres=gpu:a100:3")
    (tmp_path / "lab-gres.conf").write_text("AutoDetect=nvidia")
    files = layout("Include %c-gres.conf", slurm="ClusterName=lab\nInclude %c.conf")
    assert (files.offered, files.detector) == ({"a100": 3}, "nvidia")


@pytest.mark.parametrize(
    ("line", "cpus"),
    [
        ("CPUs=64 Sockets=2 CoresPerSocket=32 ThreadsPerCore=2", 64),
        ("Boards=1 SocketsPerBoard=2 CoresPerSocket=8 ThreadsPerCore=2 CoreSpecCount=2", 28),
        ("CPUs=16 CpuSpecList=0-1,8", 13),
        ("", None),
    ],
)
def test_how_many_cpus_make_a_whole_node(layout, line, cpus):
    assert layout("", slurm=f"NodeName=n1 {line}").cpus == cpus


def test_without_a_cgroup_a_disagreement_with_cuda_is_flagged(layout):
    unconfined = layout("Name=gpu File=/dev/nvidia[0,2,5,7]", cgroup="")
    assert found(unconfined, "0") == [("GPU-1a", "minor", True)]
    assert found(unconfined, "0,1") == [("GPU-1a", "minor", False), ("GPU-0a", "minor", False)]


def test_uuids_win_and_an_unknown_one_is_not_guessed(layout):
    assert found(layout(""), "0,1", "GPU-3a GPU-9z") == [("GPU-3a", "uuid", False), None]


def test_mig_instances_give_their_board_once_and_shift_the_numbers(layout):
    assert found(layout("AutoDetect=nvml"), "0,1,2", "MIG-1 MIG-2 2", MIG) == [
        ("GPU-0a", "uuid", False),
        ("GPU-1a", "assumed", True),
    ]


def test_an_explicit_map_wins_but_a_contradiction_is_flagged(layout):
    gpu_map = {"default": [0], "m1,n[1-3]": ["GPU-2a", 3]}
    config = Config(version=1, state_dir="/", accounting_dir="/", gpu_map=gpu_map)
    explicit = config.explicit_map("n1")
    assert found(layout(""), "0,1,2", "GPU-1a 1 2", explicit=explicit) == [
        ("GPU-2a", "map", True),
        ("GPU-3a", "map", False),
        None,
    ]


def test_a_map_that_gives_a_whole_board_twice_is_flagged(layout):
    assert found(layout(""), "1", explicit=[0, 0, 2, 3]) == [("GPU-0a", "map", True)]
    assert found(layout(""), "0,1", explicit=[0, 0, 2, 3]) == [("GPU-0a", "map", True), None]
    assert found(layout(""), "0,1", boards=MIG, explicit=[0, 0]) == [("GPU-0a", "map", False)]


def test_whether_a_node_is_divisible(layout, tmp_path):
    (tmp_path / "nodes.conf").write_text("NodeName=DEFAULT Gres=gpu:4,shard:8\nNodeName=n[1-9]")
    assert layout("", slurm="Include nodes.conf").divisible is True
    assert layout("", slurm="GresTypes=gpu,shard\nNodeName=n1 Gres=gpu:4").divisible is False
    assert layout("", slurm="Include slurm.conf").divisible is None


def test_host_lists():
    assert list(expand("a[08-10,1]b[1-2],c"))[::2] == ["a08b1", "a09b1", "a10b1", "a1b1", "c"]
