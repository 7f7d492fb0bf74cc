"""Memory and time for a long measurement of 8 simulated GPUs, on a simulated clock.

Usage: python -m benchmarks.long_run [HOURS]

The sampler and the reader each run in a process of their own, so that their peaks are apart.
"""

import multiprocessing
import resource
import sys
import tempfile
import time
from pathlib import Path


def peak_mb():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3


def sample(directory, duration_s):
    from gpuenergy_magic.devices.simulated.cards import Card
    from tests.fake_time import FakeClock, use_clock
    from tests.sampler.offline import Offline

    with use_clock(clock := FakeClock()):
        return run(Offline(directory, [Card()] * 8, clock), duration_s)


def run(host, duration_s):
    for gpu in range(8):
        for minute in range(int(duration_s / 60)):
            begin_s = host.start_s + 60 * minute + gpu
            host.world.add_load(gpu, begin_s, begin_s + 45, 500)
    host.run(duration_s)
    host.stop()
    sampler_mb = peak_mb()
    true_j = sum(host.world.true_energy_j(gpu, host.start_s, host.end_s) for gpu in range(8))
    return host.start_s, true_j, sampler_mb


def read(directory, start_s, duration_s):
    from gpuenergy_magic.results.trace import Span
    from tests.sampler.offline import read_result

    step_s = duration_s / 10
    phases = [Span(str(i), start_s + i * step_s, start_s + (i + 1) * step_s) for i in range(10)]
    before_mb, begun_s, begun_cpu_s = peak_mb(), time.perf_counter(), time.process_time()
    result = read_result(directory, start_s, start_s + duration_s, phases)
    wall_s, cpu_s = time.perf_counter() - begun_s, time.process_time() - begun_cpu_s
    return result.energy_j, wall_s, cpu_s, peak_mb() - before_mb


def main(hours):
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as directory, context.Pool(1, maxtasksperchild=1) as pool:
        start_s, true_j, sampler_mb = pool.apply(sample, (directory, hours * 3600))
        disk_mb = sum(path.stat().st_size for path in Path(directory).iterdir()) / 1e6
        print(f"Simulated, {hours:g} h: sampler {sampler_mb:.0f} MB, disk {disk_mb:.0f} MB")
        for share in (0.25, 0.5, 1):
            arguments = (directory, start_s, share * hours * 3600)
            energy_j, wall_s, cpu_s, grown_mb = pool.apply(read, arguments)
            print(
                f"{share * hours:g} h with 10 phases: result in {wall_s:.2f} s "
                f"({cpu_s:.2f} s of CPU), +{grown_mb:.0f} MB"
            )
        print(f"Error against the true energy: {energy_j / true_j - 1:+.4%}")


if __name__ == "__main__":
    main(float(sys.argv[1]) if sys.argv[1:] else 24)
