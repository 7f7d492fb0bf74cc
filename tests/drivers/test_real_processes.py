"""The sampler process and the commands, under the real nvidia-ml-py over the stub."""

import pytest

from tests.drivers.stub import ALL_ONES, LOST, UNSUPPORTED, answer_of, rule

MEASURE = """
import os, sys, time, gpuenergy_magic as ge
from tests.drivers.stub import write_rules
with ge.measure("all") as m:
    time.sleep(0.3)
    write_rules(sys.argv[2:], int(sys.argv[1]))
    time.sleep(1.2)
m.save("~/m.json")
assert "pynvml" not in sys.modules
with open(os.path.expanduser("~/m.json")) as saved:
    print(saved.read())
"""
BYTES_BINDING = """
import importlib.machinery, importlib.util, os, sys
others = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
spec = importlib.machinery.PathFinder.find_spec("pynvml", others)
real = sys.modules["pynvml"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(real)
for name in ("DeviceGetName", "DeviceGetUUID", "DeviceGetHandleByUUID", "SystemGetDriverVersion"):
    setattr(real, "nvml" + name, getattr(real, "nvml" + name).__wrapped__)
del real._PrintableStructure.__getattribute__
"""
"""The binding without its conversions of text, as the package pynvml 11.4.1 was."""
SICK = [
    rule("Name", "value"),
    rule("*", "error", LOST, gpu=1),
    rule("PowerManagementLimit", "hang", gpu=2),
    rule("Power", "value", 593_000, gpu=3),
    rule("UtilizationRates", "value", ALL_ONES, gpu=3),
    rule("PowerManagementDefaultLimit", "value", ALL_ONES, gpu=3),
    rule("Power", "error", UNSUPPORTED, gpu=4),
]


@pytest.fixture(scope="module")
def answers(stub_host):
    """The children run side by side, since they spend their time waiting."""
    hanging, old, sick = stub_host(), stub_host(), stub_host()
    lacking = [
        rule("TotalEnergyConsumption", "error", UNSUPPORTED, gpu=1),
        rule("Samples", "error", UNSUPPORTED, gpu=2),
    ]
    hanging.set(*lacking, gpus=4)
    old.set()
    (old.directory / "pynvml.py").write_text(BYTES_BINDING)
    old.environment["PYTHONPATH"] += f":{old.directory}"
    sick.set(*SICK, gpus=5)
    children = {
        "hang": hanging.start(MEASURE, "4", *lacking, rule("*", "hang", gpu=1)),
        "devices": sick.start_command("devices", "--json"),
        "limit": sick.start_command("limit", "--json"),
        "bytes": old.start(MEASURE, "1"),
        "bytes devices": old.start_command("devices", "--json"),
    }
    return {name: answer_of(child) for name, child in children.items()}


def test_the_stub_can_set_nothing(stub_host):
    assert b"nvmlDeviceSet" not in (stub_host().directory / "libnvidia-ml.so.1").read_bytes()


def test_three_gpus_are_measured_while_one_hangs(answers):
    m = answers["hang"]
    assert [gpu["complete"] for gpu in m["gpus"]] == [True, False, True, True]
    for gpu in (0, 2, 3):
        assert m["gpus"][gpu]["energy_j"] == pytest.approx(100 * m["duration_s"], rel=0.01)
    assert "gpu_lost" in m["warning_codes"]
    assert "sampler_hangs" not in m["warning_codes"]


def test_a_binding_that_answers_in_bytes_serves(answers):
    m, (gpu,) = answers["bytes"], answers["bytes devices"]["gpus"]
    assert m["energy_j"] == pytest.approx(100 * m["duration_s"], rel=0.01)
    assert (m["driver_version"], m["gpus"][0]["name"]) == ("470.stub", "Stub Tesla T4")
    assert (gpu["uuid"], gpu["pci_bus_id"]) == ("GPU-00000000-stub", "0000:01:00.0")


def test_devices_shows_the_gpus_that_answer_and_says_what_is_wrong(answers):
    facts = answers["devices"]
    shown = [(gpu["nvml_index"], gpu["power_w"], gpu["source"]) for gpu in facts["gpus"]]
    assert shown == [(0, 100, "buffer"), (3, None, "buffer"), (4, None, "counter")]
    assert (facts["gpus"][0]["name"], facts["gpus"][1]["utilization_pct"]) == ("NVIDIA GPU", None)
    lost, hung, impossible = facts["warnings"]
    assert "GPU 1 could not be opened. The GPU has fallen off the bus" in lost
    assert "GPU 2 could not be read. The driver hangs" in hung
    assert "GPU 3 gave impossible readings: power_w of 593" in impossible


def test_limit_shows_the_gpus_that_answer(answers):
    shown = [(gpu["nvml_index"], gpu["default_w"]) for gpu in answers["limit"]["gpus"]]
    assert shown == [(0, 200), (3, None), (4, 200)]
    assert len(answers["limit"]["warnings"]) == 2
