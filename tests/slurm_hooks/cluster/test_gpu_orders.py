"""Each order of GPUs that Slurm can fake: what `slurmd -G` lists, against what the hooks work out.

Debian's Slurm has no NVML, so fake_gpus.conf stands in for detection. NVML's plugin gives each GPU
its links, by which Slurm sorts. The `nvidia` plugin gives none, and Slurm then sorts by file.
"""

import os
import re
import stat
import subprocess

import pytest

from gpuenergy_magic.devices.protocol import Board
from slurm_hooks.site.gpu_mapping import gpu_order
from slurm_hooks.site.slurm_conf import GresLayout, SlurmConf, expand
from tests.slurm_hooks.cluster.slurm_versions import VERSIONS, slurm_environment

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(600)]

A100, A10, V100, DISPLAY = "NVIDIA A100", "NVIDIA A10", "Tesla V100", "Quadro P400"
ALIKE = [(A100, minor) for minor in (2, 10, 0, 1)]
MIXED = [(V100, 2), (V100, 3), (A100, 0), (A100, 1)]
WITH_DISPLAY = [(A100, 3), (DISPLAY, 0), (A100, 1), (A100, 2)]
TYPED = "Type=v100 File=@3;Type=a100 File=@[0-1];Type=v100 File=@2"
# The detector, the cards in NVML's order with their minor numbers, Gres=, and gres.conf's lines.
CERTAIN = [
    ("", ALIKE, "gpu:4", "File=@10;File=@1;File=@0;File=@2"),
    ("", ALIKE, "gpu:2", "File=@[0-2]"),
    ("", MIXED, "gpu:a100:2,gpu:v100:2", TYPED),
    ("", MIXED, "gpu:v100:2,gpu:a100:2", TYPED),
    ("", MIXED, "gpu:a100:1,gpu:v100:2,gpu:a100:1", TYPED),
    ("", MIXED, "gpu:v100:1,gpu:a100:1", TYPED),
    ("", MIXED, "gpu:4", TYPED),
    *(
        (detector, *case)
        for detector in ("nvml", "nvidia")
        for case in [
            (ALIKE, "gpu:4", ""),
            (ALIKE, "gpu:3", "File=@[0-2]"),
            (MIXED, "gpu:4", ""),
            (MIXED, "gpu:a100:2,gpu:v100:2", ""),
            (MIXED, "gpu:a100:2,gpu:v100:2", TYPED),
            (MIXED, "gpu:a100:2,gpu:v100:2", "Type=v100 File=@[2-3]"),
            (sorted(ALIKE), "gpu:a100:3", "Type=a100 File=@[1-2,10]"),
            (WITH_DISPLAY, "gpu:a100:3", "Type=a100 File=@[1-3]"),
            (WITH_DISPLAY, "gpu:a100:3", ""),
            (WITH_DISPLAY, "gpu:3", "File=@[1-3]"),
            ([(A10, 2), (DISPLAY, 1), (A100, 0)], "gpu:a10:1,gpu:a100:1", ""),
        ]
    ),
]
CERTAIN.append(("nvidia", MIXED, "gpu:a100:2,gpu:v100:1", "Type=v100 File=@3"))
DOUBTFUL = [
    ("nvml", WITH_DISPLAY, "gpu:3", ""),
    ("nvml", ALIKE, "gpu:a100:2", ""),
    ("nvml", ALIKE, "gpu:a100:3", "Type=a100 File=@[1-2,10]"),
    ("nvml", MIXED, "gpu:a100:2,gpu:v100:1", "Type=v100 File=@3"),
]


@pytest.fixture(scope="module", params=VERSIONS)
def environment(request):
    return slurm_environment(request.param)


def write_files(folder, environment, detector, cards, gres, lines):
    device, prefix = f"{folder}/nvidia", environment.get("SLURM_PREFIX")
    for _, minor in cards:
        os.mknod(f"{device}{minor}", stat.S_IFCHR | 0o600, os.makedev(1, 3))
    settings = [
        *("ClusterName=lab", "SlurmctldHost=localhost", "SlurmUser=root", "GresTypes=gpu"),
        *("AuthType=auth/none", "CredType=cred/none", "ProctrackType=proctrack/linuxproc"),
        *("SelectType=select/cons_tres", "SlurmdParameters=config_overrides", "MpiDefault=none"),
        f"SlurmdSpoolDir={folder}",
        f"NodeName=n1 NodeHostname=localhost CPUs=1 Gres={gres}",
    ]
    if prefix:
        settings.append(f"PluginDir={prefix}/plugins")
        (folder / "cgroup.conf").write_text("CgroupPlugin=disabled\n")
    (folder / "slurm.conf").write_text("\n".join(settings) + "\n")
    named = (f"Name=gpu {line}\n" for line in lines.replace("@", device).split(";") if line)
    (folder / "gres.conf").write_text("".join(named))
    if detector:
        with (folder / "fake_gpus.conf").open("w") as fake:
            for index, (name, minor) in enumerate(cards):
                links = ",".join("-1" if other == index else "0" for other in range(len(cards)))
                links = links if detector == "nvml" else "(null)"
                print(
                    name.lower().replace(" ", "_"),
                    1,
                    0,
                    links,
                    device + str(minor),
                    sep="|",
                    file=fake,
                )


@pytest.mark.parametrize("case", CERTAIN + DOUBTFUL, ids=lambda case: f"{case[0]} {case[2:]}")
def test_the_order_is_slurms_or_is_doubtful(tmp_path, environment, case):
    detector, cards, _, _ = case
    write_files(tmp_path, environment, *case)
    variables = environment | {"SLURM_CONF": str(tmp_path / "slurm.conf")}
    said = subprocess.run(
        ["slurmd", "-G", "-N", "n1"], env=variables, capture_output=True, text=True
    )
    listed = re.findall(r"Gres Name=gpu .* File=\S*/(nvidia\S+)", said.stdout + said.stderr)
    assert listed, said.stderr

    if detector:
        with (tmp_path / "gres.conf").open("a") as gres_conf:
            gres_conf.write(f"AutoDetect={detector}\n")
    boards = [Board(f"nvidia{m}", name, "", i, m, []) for i, (name, m) in enumerate(cards)]
    order = gpu_order(boards, GresLayout(SlurmConf(variables["SLURM_CONF"]), "n1"))
    assert bool(order.ambiguity) == (case in DOUBTFUL)
    if not order.ambiguity:
        assert [board.uuid for board in order.boards] == list(expand(",".join(listed)))
