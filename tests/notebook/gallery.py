"""Every kind of view, with long names, for tests of how they look. It needs a simulated host."""

from pathlib import Path

import gpuenergy_magic as ge

LONG = "/data/experiments/2025/language-model/checkpoints/with-activation-recomputation/{}.pt"
FEW = {"number": 2, "runs": 3, "gpus": "all", "quiet": True}


def step(level=1.0, duration_s=0.3):
    ge.burn(duration_s, level=level)
    ge.burn(duration_s, level=0.2)
    ge.count(4096, "tokens")


def measurement():
    with ge.measure("all", label=LONG.format("run")) as m:
        for number, name in enumerate(["load", LONG.format("forward"), LONG.format("backward")]):
            ge.label(name)
            ge.burn(0.4 + 2 * number, level=0.5 + 0.2 * number)
        ge.count(4096, "tokens")
    return m


def labelled_loop():
    with ge.measure("all") as m:
        for turn in range(150):
            for name, level in (("forward", 1.0), ("backward", 0.7), ("optimizer", 0.3)):
                ge.label(LONG.format(name))
                ge.burn(0.02 + 0.003 * (turn % 7), level=level)
                ge.count(4096, "tokens")
    return m


def total():
    return ge.total([measurement(), measurement()], label=LONG.format("total"))


def profile():
    return ge.load(Path(__file__).parents[1] / "samples" / "step-profile-1.json")


def repeat(name="fp32", level=1.0):
    return ge.repeat(lambda: step(level, 0.3 * level), label=LONG.format(name), **FEW)


def comparison():
    return ge.compare(repeat(), repeat("bf16", 0.5), repeat("tf32", 0.999))


def sweep():
    def body(path, batch, precision, compiled):
        step(0.9 if compiled else 0.6, 1 / (batch - 8 * compiled) + 0.1 * len(path) / 90)

    over = {"path": [LONG.format("early"), LONG.format("very-late")], "batch": [8, 128]}
    return ge.sweep(body, over | {"precision": ["bfloat16"], "compiled": [False, True]}, **FEW)


def session():
    steps = ge.Session("all")
    for name, duration_s in (("train", 20), ("evaluate", 3), ("save", 0.01)):
        with steps.measure(LONG.format(name)):
            step(duration_s=duration_s)
    return steps.report()


VIEWS = [measurement, labelled_loop, repeat, comparison, sweep, session, total, profile]
