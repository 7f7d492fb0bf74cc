"""What a simulated card is made of."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple


class Sensor(NamedTuple):
    """Kept apart from the estimator's profiles, so that the two can be made to disagree."""

    kind: Literal["lag", "mean"]
    period_s: float
    response_s: float
    delay_s: float = 0.0


@dataclass(frozen=True)
class Model:
    name: str
    idle_w: float
    limit_w: float
    min_limit_w: float
    full_load_w: float
    max_clock_mhz: int
    average: Sensor | None
    instant: Sensor | None = None
    buffer: Sensor | None = None
    has_counter: bool = True
    module_w: float = 0.0
    """Power of the rest of the module, which only the counter sees."""


def _hopper(name: str, module_w: float = 0.0) -> Model:
    return Model(
        name,
        *(75, 700, 200, 680, 1980),
        average=Sensor("mean", 0.1, 1.0),
        instant=Sensor("lag", 0.1, 0.013, 0.003),
        buffer=Sensor("lag", 0.02, 0.013, 0.003),
        module_w=module_w,
    )


_QUARTER_TIME = Sensor("mean", 0.101, 0.025)

MODELS = {
    "h100": _hopper("NVIDIA H100 80GB HBM3"),
    "h200": _hopper("NVIDIA H200"),
    "gh200": _hopper("NVIDIA GH200 480GB", module_w=110),
    "a100": Model("NVIDIA A100-SXM4-80GB", 60, 400, 100, 390, 1410, _QUARTER_TIME, _QUARTER_TIME),
    "rtx4090": Model(
        "NVIDIA GeForce RTX 4090",
        *(25, 450, 150, 430, 2520),
        average=Sensor("mean", 0.1, 1.0),
        instant=Sensor("mean", 0.1, 0.1),
    ),
    "t4": Model("Tesla T4", 12, 70, 60, 68, 1590, Sensor("mean", 0.1, 0.1)),
    "v100": Model("Tesla V100-SXM2-32GB", 40, 300, 150, 290, 1530, Sensor("mean", 0.02, 0.01)),
    "k20": Model(
        "Tesla K20c", 48, 225, 150, 160, 705, Sensor("lag", 0.014, 0.84), has_counter=False
    ),
    "unknown": Model("NVIDIA Z900", 30, 300, 100, 290, 2000, Sensor("mean", 0.1, 0.6, 0.05)),
    "jetson": Model("Orin (nvgpu)", 5, 40, 15, 35, 1300, None, has_counter=False),
}


@dataclass(frozen=True)
class Card:
    """One simulated GPU, with the faults that it is born with."""

    model: str = "h100"
    bus: int | None = None
    minor: int | None = None
    cuda_rank: int | None = None
    mig_instances: int = 0
    noise_w: float = 0.3
    unsupported: Sequence[str] = ()
    """NVML getters that answer "not supported", such as "Samples"."""
    missing: Sequence[str] = ()
    """NVML getters that the driver lacks."""
    refuses_handle: bool = False
    refuses_limit: bool = False
    counter_gain: float = 1.0
    stamp_offset_s: float = 0.0
    bad_stamps: bool = False
    """The buffer also holds zero and repeated stamps."""
    pid_offset: int = 0
    """Added to process ids, as the host's differ from a container's."""
