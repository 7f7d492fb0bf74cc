"""What `%%gpuenergy` costs, in a real kernel with the live plot on.

GPUENERGY_SIMULATE=1 python benchmarks/notebook.py      # without the variable, on the real GPU
"""

import ast
import os
import statistics
import time

import nbformat
from jupyter_client.manager import start_new_kernel

CELLS = 15
LOOP_S, LOOP_PAIRS = 3.0, 6
PHASES = """for n in range(12):
    ge.label(f"epoch {n}"); ge.burn(1.5); ge.label("evaluate"); ge.burn(0.5, level=0.4)"""
# Like a loop of kernel launches, it is short of CPU and lets the GIL go in every call.
LOOP = f"""time.sleep(1)
calls, began = 0, (time.perf_counter(), time.process_time(), time.thread_time())
while time.perf_counter() < began[0] + {LOOP_S}:
    launch(); calls += 1
others_s = (time.process_time() - began[1]) - (time.thread_time() - began[2])
(calls, others_s)"""


class Kernel:
    def __enter__(self):
        self.manager, self.client = start_new_kernel()
        return self

    def __exit__(self, *_exception):
        self.client.stop_channels()
        self.manager.shutdown_kernel()

    def run(self, source):
        """The seconds that a cell took, and its messages."""
        messages, began_s = [], time.perf_counter()
        reply = self.client.execute_interactive(
            source, allow_stdin=True, stdin_hook=print, output_hook=messages.append
        )
        assert reply["content"]["status"] == "ok", reply["content"]
        return time.perf_counter() - began_s, messages

    def value(self, source):
        (shown,) = (m["content"] for m in self.run(source)[1] if m["msg_type"] == "execute_result")
        return ast.literal_eval(shown["data"]["text/plain"])


def load_time():
    times_s = []
    for _ in range(5):
        with Kernel() as kernel:
            kernel.run("pass")
            times_s.append(kernel.run("%load_ext gpuenergy_magic")[0])
    print(f"%load_ext: {statistics.median(times_s) * 1e3:.0f} ms (target 200)")


def added_time(kernel):
    first_s, _ = kernel.run("%%gpuenergy\npass")
    print(f"The first measured cell: {first_s:.2f} s")
    for body in ("pass", "ge.burn(0.01)", "ge.burn(0.5)"):
        for flags in ("", " -q"):
            added_s = [
                kernel.run(f"%%gpuenergy{flags}\n{body}")[0] - kernel.run(body)[0]
                for _ in range(CELLS)
            ]
            median_ms = statistics.median(added_s) * 1e3
            print(f"Added to `{body}` by %%gpuenergy{flags}: {median_ms:.0f} ms (target 150)")


def growth(kernel):
    for name, body in (("1 s", "ge.burn(1)"), ("24 s in 24 phases", PHASES)):
        messages = kernel.run(f"%%gpuenergy --gpus 0\n{body}")[1]
        kept = [m for m in messages if m["msg_type"] == "display_data"][2:]  # not the live view
        cell = nbformat.v4.new_code_cell(outputs=[nbformat.v4.output_from_msg(m) for m in kept])
        size = len(nbformat.writes(nbformat.v4.new_notebook(cells=[cell])).encode())
        print(f"Notebook growth for a cell of {name}: {size / 1e3:.0f} kB (target 60)")


def slowdown(kernel):
    kernel.run("import ctypes; launch = ctypes.CDLL(None).getpid")
    losses, shares = [], []
    for pair in range(LOOP_PAIRS):
        order = ["", "%%gpuenergy --gpus all\n"][:: 1 if pair % 2 else -1]
        seen = {bool(magic): kernel.value(magic + LOOP) for magic in order}
        losses.append(1 - seen[True][0] / seen[False][0])
        shares.append((seen[True][1] - seen[False][1]) / LOOP_S)
    print(
        f"A launch-bound loop under the live plot: {statistics.median(losses):.1%} slower "
        f"({min(losses):.1%} to {max(losses):.1%}; target under 1%). The kernel's other threads "
        f"take {statistics.median(shares):.2%} of a core."
    )


def main():
    print("SIMULATED GPU" if os.environ.get("GPUENERGY_SIMULATE") else "Real GPU")
    load_time()
    with Kernel() as kernel:
        kernel.run("%load_ext gpuenergy_magic\nimport time, gpuenergy_magic as ge\nge.burn(0)")
        for benchmark in (added_time, growth, slowdown):
            benchmark(kernel)


if __name__ == "__main__":
    main()
