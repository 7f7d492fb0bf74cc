"""`read()` on a real GPU: its cost and age, a 90 ms step beside Zeus, and a callback. About 60 s.

Usage: python -m benchmarks.reading. It needs torch, transformers and zeus, and only reads the GPU.
With GPUENERGY_SIMULATE it rehearses itself, without Zeus.
"""

import os
import statistics
import tempfile
import time

import numpy as np
import torch

import gpuenergy_magic as ge

STEP_S, ROUNDS = 0.09, 4
SIMULATED = bool(os.environ.get("GPUENERGY_SIMULATE"))


def make_step():
    """A step that is bound by memory, since one at the power limit drifts more than we look for."""
    if SIMULATED:
        return lambda: ge.burn(STEP_S)
    tensor = torch.ones(1 << 27, device="cuda")

    def step(launches):
        for _ in range(launches):
            tensor.mul_(1.0)
        torch.cuda.synchronize()

    step(300)
    launches = round(100 * STEP_S / mean_s(lambda: step(100), 3))
    return lambda: step(launches)


def mean_s(action, repeats):
    start_s = time.perf_counter()
    for _ in range(repeats):
        action()
    return (time.perf_counter() - start_s) / repeats


def zeus_step(step):
    if SIMULATED:
        return step
    from zeus.monitor import ZeusMonitor

    zeus = ZeusMonitor(gpu_indices=[0], cpu_indices=[])

    def measured():
        zeus.begin_window("step")
        step()
        zeus.end_window("step")

    return measured


def read_every_step(step, log, costs_s, ages_s):
    """The mean step, the first read's cost, and the last read plus the rest against the end."""
    with ge.measure(log=log) as m:

        def step_and_read():
            step()
            ge.count(4096, "tokens")
            start_s = time.perf_counter()
            reading = m.read()
            costs_s.append(time.perf_counter() - start_s)
            ages_s.append(reading["age_s"])

        mean_s(step_and_read, 12)  # the follower starts meanwhile
        first_s = max(costs_s[-12:])
        del costs_s[-12:]
        step_s, last = mean_s(step_and_read, 24), m.read()
    series = m.gpus[0].series
    used_j = np.append(0, np.cumsum(series.corrected_w[:-1] * np.diff(series.time_s)))
    rest_j = used_j[-1] - np.interp(last["duration_s"], series.time_s, used_j)
    if log:
        print(f"The log against the final figure: {ge.load(log).energy_j / m.energy_j - 1:+.3%}")
    return step_s, first_s, (last["energy_j"] + rest_j) / m.energy_j - 1


def steps(directory):
    step, costs_s, ages_s, ours, theirs, firsts_s, errors = make_step(), [], [], [], [], [], []
    with_zeus = zeus_step(step)
    for number in range(ROUNDS):
        log = f"{directory}/{number}.log" if number % 2 else None
        before_s = mean_s(step, 8)
        step_s, first_s, error = read_every_step(step, log, costs_s, ages_s)
        mean_s(step, 3)  # the sampler goes to rest
        plain_s = (before_s + mean_s(step, 8)) / 2
        ours.append(step_s / plain_s - 1)
        theirs.append(mean_s(with_zeus, 5) / plain_s - 1)
        firsts_s.append(first_s)
        errors.append(error)
    median_us, p95_us, most_us = np.percentile(costs_s, [50, 95, 100]) * 1e6
    print(
        f"read() after each step: median {median_us:.0f} µs, mean {np.mean(costs_s) * 1e6:.0f}, "
        f"95th percentile {p95_us:.0f}, most {most_us:.0f} (n = {len(costs_s)})"
    )
    print("Slowest read of each first second, ms:", *(f"{one * 1e3:.1f}" for one in firsts_s))
    print(f"Age: median {np.median(ages_s):.3f} s, most {max(ages_s):.3f} s")
    for name, ratios in (("read()", ours), ("Zeus", theirs))[: 1 if SIMULATED else 2]:
        error = statistics.stdev(ratios) / ROUNDS**0.5
        print(f"A {plain_s * 1e3:.0f} ms step with {name}: {np.mean(ratios):+.2%} ± {error:.2%}")
    print("Last read and the rest, against the final figure:", *(f"{e:+.3%}" for e in errors))
    with ge.measure() as m:
        m.read()
        time.sleep(1)
        print(f"read() in a tight loop: {mean_s(m.read, 50_000) * 1e6:.1f} µs")


def callback(directory):
    import transformers

    from gpuenergy_magic.integrations.huggingface import EnergyCallback

    width, length = (8, 16) if SIMULATED else (768, 512)
    config = transformers.GPT2Config(n_embd=width, n_layer=4, n_head=4)
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(1000, (800, length))]
    arguments = transformers.TrainingArguments(
        directory,
        max_steps=40,
        logging_steps=10,
        eval_strategy="steps",
        eval_steps=20,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        include_num_input_tokens_seen=True,
    )
    model, energy = transformers.GPT2LMHeadModel(config), EnergyCallback()
    trainer = transformers.Trainer(
        model, arguments, train_dataset=rows, eval_dataset=rows[:80], callbacks=[energy]
    )
    with ge.measure() as around:
        logged_j = trainer.train().metrics["gpu_energy_j"]
    print(energy.measurement)
    print(f"The Trainer logged {logged_j:.1f} J; around train(): {around.energy_j:.1f} J")


if __name__ == "__main__":
    print("SIMULATED" if SIMULATED else torch.cuda.get_device_name())
    with tempfile.TemporaryDirectory() as scratch:
        steps(scratch)
        callback(scratch)
