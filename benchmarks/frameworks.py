"""`%%gpuenergy` on PyTorch, CuPy and JAX, through a real IPython shell, on a real GPU.

    python benchmarks/frameworks.py [torch] [cupy] [jax]

Each framework gets a process of its own. No body waits for the GPU, so the duration that the magic
reports shows whether it did.
"""

import os
import statistics
import subprocess
import sys
import time
from importlib.util import find_spec
from typing import NamedTuple

from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.capture import capture_output

PAIRS = 5


class Workload(NamedTuple):
    setup: str
    flags: str
    body: str
    wait: str


WORKLOADS = {
    "torch": Workload(
        """import torch
layer = torch.nn.TransformerEncoderLayer(1024, 16, 4096, batch_first=True)
model = torch.nn.TransformerEncoder(layer, 12).cuda()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
batch = torch.randn(64, 512, 1024, device="cuda")""",
        "--per 32768 tokens",
        """ge.label("forward")
with torch.autocast("cuda", torch.bfloat16):
    loss = (model(batch) - batch).square().mean()
ge.label("backward")
loss.backward()
ge.label("update")
optimizer.step()
optimizer.zero_grad()""",
        "torch.cuda.synchronize()",
    ),
    "cupy": Workload(
        """import cupy
x = cupy.linspace(0, 1, 1 << 28, dtype=cupy.float32)
y = cupy.empty_like(x)
logistic = cupy.ElementwiseKernel(
    "float32 x", "float32 y", "y = x; for (int n = 0; n < 200; n++) y = 3.9f * y * (1 - y);"
)""",
        "",
        "for _ in range(100):\n    logistic(x, y)",
        "cupy.cuda.Device().synchronize()",
    ),
    "jax": Workload(
        """import jax, jax.numpy as jnp
assert jax.default_backend() == "gpu", "JAX sees no GPU"
x = jax.random.normal(jax.random.key(0), (8192, 8192), jnp.bfloat16)
chain = jax.jit(lambda x: jax.lax.fori_loop(0, 200, lambda _, y: jnp.tanh(y @ x / 64), x))""",
        "",
        "y = chain(x)",
        "y.block_until_ready()",
    ),
}


def timed(shell, source):
    with capture_output() as captured:
        began_s = time.perf_counter()
        result = shell.run_cell(source)
        took_s = time.perf_counter() - began_s
    if not result.success:
        sys.exit(captured.stdout + captured.stderr)
    return took_s, captured.stdout + captured.stderr


def measure(workload):
    shell = InteractiveShell.instance()
    load_s, _ = timed(shell, "%load_ext gpuenergy_magic")
    timed(shell, f"import gpuenergy_magic as ge\n{workload.setup}")
    plain = f"{workload.body}\n{workload.wait};"
    measured = f"%%gpuenergy -v m {workload.flags}".rstrip() + f"\n{workload.body}"
    for source in (plain, plain, measured):
        timed(shell, source)
    plain_s, added_s, reported_s = [], [], []
    for _ in range(PAIRS):
        plain_s.append(timed(shell, plain)[0])
        time.sleep(1.0)  # so that an idle level can be seen
        took_s, shown = timed(shell, measured)
        added_s.append(took_s - plain_s[-1])
        reported_s.append(shell.user_ns["m"].duration_s)
        time.sleep(1.0)
    plain_ms, added_ms, reported_ms = (
        statistics.median(times_s) * 1e3 for times_s in (plain_s, added_s, reported_s)
    )
    print(f"{measured}\n\n{shown}")
    print(
        f"Medians of {PAIRS}: the plain cell, waited for, takes {plain_ms:.0f} ms; the magic "
        f"reports {reported_ms:.0f} ms and adds {added_ms:.0f} ms (target 150). "
        f"%load_ext took {load_s * 1e3:.0f} ms (target 200).\n"
    )


def main(names):
    if unknown := set(names) - set(WORKLOADS):
        sys.exit(f"Choose from {', '.join(WORKLOADS)}, not {', '.join(unknown)}.")
    if len(names) != 1:
        statuses = [subprocess.call([sys.executable, __file__, n]) for n in names or WORKLOADS]
        sys.exit(any(statuses))
    print(f"== {names[0]}", flush=True)
    if find_spec(names[0]) is None:
        sys.exit(f"{names[0]} is not installed.")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    measure(WORKLOADS[names[0]])


if __name__ == "__main__":
    main(sys.argv[1:])
