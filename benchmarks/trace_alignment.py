"""How well our tracks line up with torch.profiler's on a real GPU, and the memory's own energy.

It reads the merged trace back, as a viewer would. Needs torch, and 20 s.
"""

import json
import os
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from loads import launches_per_s, make_loads, run

import gpuenergy_magic as ge

BURSTS, BURST_S, REST_S = 12, 0.15, 0.2


def crossings_us(events, level_w):
    """When the power track passes a level: rows of (up, down)."""
    track = [e for e in events if e["ph"] == "C" and e["name"].endswith(" power")]
    time_us, power_w = np.array([(e["ts"], e["args"]["W"]) for e in track]).T
    return time_us[1:][np.diff(power_w > level_w)].reshape(-1, 2)


def report(name, offsets_us):
    print(f"  {name}: median {np.median(offsets_us):+.0f} µs, worst {max(abs(offsets_us)):.0f} µs")


def alignment(launch, directory, labelled):
    count = round(BURST_S * launches_per_s(launch))
    activities = [torch.profiler.ProfilerActivity.CUDA]
    with torch.profiler.profile(activities=activities) as profiler, ge.measure() as m:
        for _ in range(BURSTS):
            time.sleep(REST_S)
            if labelled:
                ge.label("first half", sync="events")
            for number in range(count):
                if labelled and number == count // 2:
                    ge.label("second half", sync="events")  # the host is far ahead by now
                launch()
            torch.cuda.synchronize()
        time.sleep(REST_S)
    m.save_trace(path := Path(directory, f"merged-{labelled}.json"), profiler)
    events = json.loads(path.read_text())["traceEvents"]
    kernels = np.array(sorted((e["ts"], e["dur"]) for e in events if e.get("cat") == "kernel"))
    kernels = kernels.reshape(BURSTS, -1, 2)
    if labelled:
        dated_us = np.array([e["ts"] for e in events if e.get("name") == "second half"])
        middle = kernels[:, count // 2 * kernels.shape[1] // count, 0]
        report('a label with sync="events", after its kernel', dated_us - middle)
    else:
        power_w = m.gpus[0].series.corrected_w
        up_us, down_us = crossings_us(events, np.percentile(power_w, [10, 90]).mean()).T
        report("power rises, after the first kernel starts", up_us - kernels[:, 0, 0])
        report("power falls, after the last kernel ends", down_us - kernels[:, -1].sum(axis=1))


def memory(loads):
    for name in ("copy", "light"):
        count = round(4 * launches_per_s(loads[name]))
        with ge.measure() as m:
            run(loads[name], count)
        print(f"  {name}: the memory took {m.memory_energy_j} J of {m.energy_j:.0f} J")


if __name__ == "__main__":
    loads = make_loads()
    memory(loads)
    for labelled in (True, False):
        alignment(loads["matmul"], os.environ.get("OUT") or tempfile.mkdtemp(), labelled)
