"""`ge.profile` on a real GPU, which it only reads. It needs PyTorch, and CuPy for `unreplayable`.

    python benchmarks/operators.py                              the targets, in about 90 s
    python benchmarks/operators.py held_back below_the_limit    two more kinds of load, 40 s
    python benchmarks/operators.py state own_kernels full unreplayable   the promises, 80 s

Profiles are saved in OUT, if that is set. The exit status is 1 if anything misses.
"""

import gc
import os
import sys
import time
import traceback
from pathlib import Path

import operator_steps as steps
import torch

import gpuenergy_magic as ge

SUM_SHARE, CHANGE_SHARE, PROFILE_S = 0.05, 0.15, 20.0
missed = []


def judge(met, words):
    print(f"{'met   ' if met else 'MISSED'} {words}", flush=True)
    if not met:
        missed.append(words)


def profiled(name, step, model, **options):
    started_s = time.perf_counter()
    found = ge.profile(step, model, label=name, **options)
    took_s = time.perf_counter() - started_s
    print(f"\n{found}\nProfiled in {took_s:.1f} s")
    if out := os.environ.get("OUT"):
        found.save(Path(out, f"{name}.json"))
    return found, took_s


def adding_up(name, step, model, *, timed=False):
    step()  # PyTorch's own start is no part of the profile's time
    found, took_s = profiled(name, step, model)
    off = -found.unexplained_j / found.energy_j
    judge(abs(off) <= SUM_SHARE, f"{name}: the parts are {off:+.1%} from {found.energy_j:.3f} J")
    if timed:
        judge(took_s <= PROFILE_S, f"{name}: profiled in {took_s:.1f} s")
    return found


def change(words, predicted_j, measured_j, by_time_j=None):
    """At the power limit, a cool operator's row misses. `by_time_j` is then the other bound."""
    off = predicted_j / measured_j - 1
    words += f": predicted {predicted_j:+.2f} J, measured {measured_j:+.2f} J, {off:+.1%}"
    if by_time_j is None or abs(off) <= CHANGE_SHARE:
        judge(abs(off) <= CHANGE_SHARE, words)
    else:
        print(f"KNOWN MISS {words}")
        between = abs(predicted_j) <= abs(measured_j) <= abs(by_time_j)
        judge(between, f"it lies between that and its share of the time, {by_time_j:+.2f} J")


def energy_j(step, doubling=()):
    """The step's energy, with the forward pass of some modules run twice."""

    def again(module, inputs, _output):
        with torch.no_grad():
            module.forward(*inputs)

    hooks = [module.register_forward_hook(again) for module in doubling]
    repeated = ge.repeat(step, runs=2)
    for hook in hooks:
        hook.remove()
    return repeated.energy_j


def launch_bound():
    adding_up("launch-bound", *steps.transformer(8), timed=True)


def at_the_limit():
    step, model = steps.transformer(192)
    found = adding_up("at-the-limit", step, model, timed=True)
    products = [p for p in found.parts if p.operator == "addmm" and p.module.endswith("linear2")]

    before_j = energy_j(step)
    after_j = energy_j(step, [layer.linear2 for layer in model.encoder.layers])
    change("linear2's addmm doubled", sum(p.energy_j for p in products), after_j - before_j)


def convolutions():
    step, model = steps.convolutions()
    found = adding_up("convolutions", step, model)
    before_j, power_w = energy_j(step), found.mean_power_w
    convolution = next(one for one in found.operators if one.name == "convolution")
    after_j = energy_j(step, [stage[0] for stage in model[:-3]])
    change("convolution doubled", convolution.energy_j, after_j - before_j)
    norms = [one for one in found.operators if "batch_norm" in one.name]
    norm = next(one for one in norms if "backward" not in one.name)
    after_j = energy_j(step, [stage[1] for stage in model[:-3]])
    change("batch norm doubled", norm.energy_j, after_j - before_j, power_w * norm.duration_s)
    for stage in model[:-3]:
        del stage[1]
    norms_j, norms_s = sum(one.energy_j for one in norms), sum(one.duration_s for one in norms)
    change("batch norm removed", -norms_j, energy_j(step) - before_j, -power_w * norms_s)


def below_the_limit():
    step, _ = steps.product_and_copies()
    found = adding_up("below-the-limit", step, None)
    energies_j = {one.name: one.energy_j for one in found.operators}
    change("mm removed", -energies_j["mm"], energy_j(lambda: step(products=0)) - found.energy_j)
    change("clone doubled", energies_j["clone"], energy_j(lambda: step(copies=24)) - found.energy_j)


def held_back():
    adding_up("held-back", *steps.products())


def decode():
    adding_up("decode", *steps.decode())


def state():
    """After a profile, everything is as after the same number of plain executions."""

    def outcome(execute):
        torch.manual_seed(0)
        with torch.device("cuda"):
            nn = torch.nn
            layers = nn.Linear(512, 512), nn.BatchNorm1d(512), nn.Dropout(), nn.RReLU()
            model, rows = nn.Sequential(*layers), torch.randn(4096, 512)
            recurrent, own = nn.LSTM(512, 64, 2, dropout=0.2), torch.Generator("cuda")
        weights = [*model.parameters(), *recurrent.parameters()]
        optimizer = torch.optim.AdamW(weights, fused=True)

        def step():
            noise = torch.rand(rows.shape, device="cuda", generator=own)
            recurrent(model(rows + noise).view(8, -1, 512))[0].square().mean().backward()
            optimizer.step()

        execute(step, model)
        moments = [value for state in optimizer.state.values() for value in state.values()]
        random = [torch.cuda.get_rng_state(), own.get_state()]
        return [*weights, *(w.grad for w in weights), *model.buffers(), *moments, *random]

    after = outcome(lambda step, model: profiled("state", step, model, number=20, runs=2))
    plain = outcome(lambda step, _: [step() for _ in range(20 * 2 + 2)])
    differ = [n for n, pair in enumerate(zip(after, plain, strict=True)) if not torch.equal(*pair)]
    judge(not differ, f"state: of {len(plain)} tensors, {differ or 'none'} differ from plain runs'")


def own_kernels():
    """Triton kernels, a custom operator and a graph are replayed, and leave all state as it was."""
    import own_kernels

    def outcome(execute):
        torch.compiler.reset()
        torch.manual_seed(0)
        step, model, state = own_kernels.training()
        for _ in range(3):
            step()
        execute(step, model)
        return [*model.parameters(), *state, torch.cuda.get_rng_state()]

    def profile(step, model):
        graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
        found, _ = profiled("own-kernels", step, model, number=20, runs=2)
        estimated = {one.name: one.reason for one in found.operators if one.estimated}
        judge(not estimated, f"own kernels: {estimated or 'none'} estimated")
        again = torch._dynamo.utils.counters["stats"]["unique_graphs"] - graphs
        judge(not again, f"own kernels: {again} graphs were compiled again")

    after, plain = outcome(profile), outcome(lambda step, _: [step() for _ in range(20 * 2 + 2)])
    # Two plain runs of this step differ too, from the first execution on, by rounding.
    differ = [
        n
        for n, (one, other) in enumerate(zip(after, plain, strict=True))
        if (one.double() - other.double()).abs().max() > 1e-3 * other.abs().max()
    ]
    judge(not differ, f"own kernels: of {len(plain)} tensors, {differ or 'none'} differ")


def full():
    step, model = steps.filling(0.9)
    torch.cuda.reset_peak_memory_stats()
    step(), step()
    share = torch.cuda.max_memory_allocated() / torch.cuda.mem_get_info()[1]
    found, _ = profiled("full", step, model, runs=2)
    estimated = sum(one.estimated_j for one in found.operators) / found.energy_j
    words = f"full: a step in {share:.0%} of the memory has {estimated:.0%} estimated"
    judge(bool(found.operators) and estimated < SUM_SHARE, words)


def unreplayable():
    step, model = steps.unreplayable()
    step()
    found, _ = profiled("unreplayable", step, model, runs=1)
    reasons = {part.reason for part in found.parts}
    wanted = {"", "custom kernel", "in a CUDA graph", "collective"}
    judge(reasons == wanted, f"unreplayable: estimated as {sorted(reasons - {''})}")
    torch.distributed.destroy_process_group()


TARGETS = (launch_bound, at_the_limit, convolutions, decode)
CASES = {
    case.__name__: case
    for case in (*TARGETS, held_back, below_the_limit, state, own_kernels, full, unreplayable)
}


def main(names):
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    for case in [CASES[name] for name in names] or TARGETS:
        torch.manual_seed(0)
        try:
            case()
        except Exception:
            judge(False, f"{case.__name__}: {traceback.format_exc()}")
        gc.collect()
        torch.cuda.empty_cache()
    print(f"\n{len(missed)} missed")
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
