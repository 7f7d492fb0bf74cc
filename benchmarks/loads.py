"""GPU loads of several kinds, for the benchmarks on a real card. Needs torch."""

import time

import torch
from torch.nn import functional


def make_loads():
    """For each kind, a function that launches about a millisecond of it or less."""

    def half(*shape):
        return torch.randn(*shape, device="cuda", dtype=torch.bfloat16)

    square, images, filters = half(4096, 4096), half(32, 128, 56, 56), half(128, 128, 3, 3)
    heads, token = half(4, 16, 2048, 64), half(1, 4096)
    weights = [half(4096, 4096) for _ in range(16)]
    single = torch.randn(2048, 2048, device="cuda")
    source = torch.randn(1 << 27, device="cuda")
    target = torch.empty_like(source)
    loads = {
        "matmul": lambda: square @ square,
        "copy": lambda: target.copy_(source),
        "light": lambda: single @ single,
        "convolution": lambda: functional.conv2d(images, filters, padding=1),
        "attention": lambda: functional.scaled_dot_product_attention(heads, heads, heads),
        "fft": lambda: torch.fft.fft2(single),
        "decode": lambda: [token @ weight for weight in weights],
        "sort": lambda: source[: 1 << 22].sort(),
    }
    mixed = [loads[name] for name in ("convolution", "sort", "attention", "decode")]
    return loads | {"mix": lambda: [launch() for launch in mixed]}


def run(launch, count):
    for _ in range(count):
        launch()
    torch.cuda.synchronize()


def launches_per_s(launch):
    run(launch, 20)
    time.sleep(0.1)
    start_s = time.perf_counter()
    run(launch, 60)
    return 60 / (time.perf_counter() - start_s)


def restless(loads, rates, duration_s, chance):
    """Bursts of any kind and pauses, each of 10 to 80 ms, for about this long."""
    end_s = time.perf_counter() + duration_s
    while True:
        name = chance.choice(sorted(loads))
        run(loads[name], max(round(chance.uniform(0.01, 0.08) * rates[name]), 1))
        if time.perf_counter() > end_s:
            return
        time.sleep(chance.uniform(0.01, 0.08))
