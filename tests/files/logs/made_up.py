"""Logs whose energy is known by construction."""

from datetime import datetime, timedelta
from pathlib import Path

SAMPLES = Path(__file__).parents[2] / "samples"
START = datetime(2024, 3, 14, 10, 12, 46, 483000)
HEADER = "timestamp, name, utilization.gpu [%], clocks.current.sm [MHz], power.draw [W]"


def stamp(time_s, start=START):
    return (start + timedelta(seconds=time_s)).strftime("%Y/%m/%d %H:%M:%S.%f")[:-3]


def step_w(time_s):
    return 260.25 if 3 <= time_s < 7 else 60.25


def query_rows(start=START, rows=101):
    """An A100, logged every 0.1 s for 10 s, which uses 1402.5 J."""
    return [
        f"{stamp(i / 10, start)}, NVIDIA A100-SXM4-80GB, 50 %, 1410 MHz, {step_w(i / 10):.2f} W"
        for i in range(rows)
    ]


def text(*lines):
    return "".join(f"{line}\n" for line in lines)


def warned(measurement, words):
    return any(words in warning for warning in measurement.warnings)
