"""Accuracy on a real GPU, with Zeus measuring the same bursts. Needs torch and zeus.

Usage: python benchmarks/accuracy_live.py [DIRECTORY for the raw readings]

A lone burst's reference is the energy counter's rise between quiet ticks, less idle draw outside
the burst. Under 35 ms we may use the counter too, so there the reference is the mean power of a
long train of the same burst, times the duration. Back to back, the bursts are themselves the train.
"""

import json
import random
import shutil
import statistics
import sys
import time
from itertools import pairwise
from pathlib import Path

import torch
from scoring import print_table
from zeus.monitor import ZeusMonitor

import gpuenergy_magic as ge
from gpuenergy_magic.clock import now_s
from gpuenergy_magic.estimate.sensor_profile import SHORT_BURST_S
from gpuenergy_magic.measurement import window_of
from gpuenergy_magic.meters.nvidia.nvml import Driver
from gpuenergy_magic.sampling.shared_sampler import shared_sampler

TICK_S = 0.1
device = Driver("").by_index(0)
zeus = ZeusMonitor(gpu_indices=[0], cpu_indices=[])
chance = random.Random(0)


def make_loads():
    half = torch.randn(4096, 4096, device="cuda", dtype=torch.bfloat16)
    single = torch.randn(2048, 2048, device="cuda")
    source = torch.randn(1 << 27, device="cuda")
    target = torch.empty_like(source)
    return {
        "matmul": lambda: half @ half,
        "copy": lambda: target.copy_(source),
        "light": lambda: single @ single,
    }


def run(launch, count):
    for _ in range(count):
        launch()
    torch.cuda.synchronize()


def launches_per_s(launch):
    run(launch, 20)
    time.sleep(0.3)
    start_s = now_s()
    run(launch, 100)
    return 100 / (now_s() - start_s)


def next_tick():
    before_j = device.counter_j()
    while (energy_j := device.counter_j()) == before_j:
        time.sleep(0.005)
    return now_s(), energy_j


def quiet_tick():
    """The time and value of a tick, and idle power. A median, since a read can delay a tick."""
    ticks = [next_tick() for _ in range(4)]
    idle_w = statistics.median(b[1] - a[1] for a, b in pairwise(ticks)) / TICK_S
    carried_j = [energy_j + idle_w * TICK_S * (3 - i) for i, (_, energy_j) in enumerate(ticks)]
    return ticks[-1][0], statistics.median(carried_j), idle_w


def counted_j(before, after, busy_s):
    span_s = round((after[0] - before[0]) / TICK_S) * TICK_S
    return after[1] - before[1] - (before[2] + after[2]) / 2 * (span_s - busy_s)


def measured(launch, count):
    zeus.begin_window("burst")
    with ge.measure() as measurement:
        run(launch, count)
    return measurement, zeus.end_window("burst").total_energy


def row_of(measurement, zeus_j, **rest):
    return {
        "energy_j": measurement.energy_j,
        "uncertainty_j": measurement.uncertainty_j,
        "start_s": window_of(measurement).start_s,
        "duration_s": measurement.duration_s,
        "zeus_j": zeus_j,
        **rest,
    }


def lone_bursts(name, launch, count, repeats, group):
    before = quiet_tick()
    for _ in range(repeats):
        time.sleep(0.05 + chance.uniform(0, TICK_S))
        measurement, zeus_j = measured(launch, count)
        time.sleep(0.3)
        after = quiet_tick()
        reference_j = counted_j(before, after, measurement.duration_s)
        yield row_of(measurement, zeus_j, group=group, load=name, reference_j=reference_j)
        before = after


def train_power_w(launch, count, bursts):
    before, busy_s = quiet_tick(), 0.0
    for _ in range(bursts):
        start_s = now_s()
        run(launch, count)
        busy_s += (burst_s := now_s() - start_s)
        time.sleep(chance.uniform(0.03, 0.05) + burst_s)
    time.sleep(0.2)
    return counted_j(before, quiet_tick(), busy_s) / busy_s


def back_to_back(name, launch, count, repeats):
    before, train = quiet_tick(), []
    for _ in range(repeats):
        train.append(measured(launch, count))
        time.sleep(chance.uniform(0.002, 0.03))
    time.sleep(0.3)
    after = quiet_tick()
    busy_s = sum(measurement.duration_s for measurement, _ in train)
    power_w = counted_j(before, after, busy_s) / busy_s
    for measurement, zeus_j in train:
        reference_j = power_w * measurement.duration_s
        yield row_of(
            measurement, zeus_j, group="100 ms, back to back", load=name, reference_j=reference_j
        )


def main():
    loads, rows = make_loads(), []
    rates = {name: launches_per_s(launch) for name, launch in loads.items()}
    print(measured(loads["copy"], 10)[0], f"\nDriver {device.driver.version()}\n")
    time.sleep(1)
    for duration_s, repeats in ((0.01, 8), (0.02, 8), (0.05, 7), (0.1, 10), (1.0, 6)):
        for name, launch in loads.items():
            count = round(duration_s * rates[name])
            lone = list(lone_bursts(name, launch, count, repeats, f"{duration_s * 1e3:g} ms"))
            if duration_s < SHORT_BURST_S:
                power_w = train_power_w(launch, count, round(1.8 / (0.04 + 2 * duration_s)))
                for row in lone:
                    row["ticks_j"] = row["reference_j"]
                    row["reference_j"] = power_w * row["duration_s"]
            rows += lone
    # Matrix products are left out: they meet the power limit, so no two of a train are alike.
    for name in ("copy", "light"):
        rows += back_to_back(name, loads[name], round(0.1 * rates[name]), 25)
    if sys.argv[1:]:
        Path(sys.argv[1], "bursts.json").write_text(json.dumps(rows))
        shutil.make_archive(f"{sys.argv[1]}/readings", "gztar", shared_sampler().index.directory)
    print_table(rows)


if __name__ == "__main__":
    main()
