"""The real scheduler and read-back on simulated GPUs and a fake clock, in one process."""

import os
from pathlib import Path

import numpy as np

from gpuenergy_magic.devices.backends import open_backend, open_cpu_meter
from gpuenergy_magic.devices.simulated.world import World
from gpuenergy_magic.results.summary import summarise
from gpuenergy_magic.sampler.index import SpoolIndex
from gpuenergy_magic.sampler.messages import Close, Open
from gpuenergy_magic.sampler.reader import TraceReader, read_traces
from gpuenergy_magic.sampler.scheduler import Scheduler
from gpuenergy_magic.sampler.spool import Spool
from gpuenergy_magic.sensors.profile_store import choose_profile
from tests.fake_time import thin_here


class Offline:
    """A window on every card, open from `start_s`. `clock` is the `FakeClock` in use."""

    def __init__(self, directory, cards, clock):
        self.clock, self.directory = clock, str(directory)
        self.world = World.create(Path(directory, "world"), cards)
        backend = open_backend(str(self.world.directory))
        cpus = open_cpu_meter(str(self.world.directory))
        self.spool = Spool(self.directory, thin_here)
        self.scheduler = Scheduler(backend, cpus, self.spool, os.getpid())
        clock.workers.add(self.scheduler)
        self.start_s = clock.time_s
        uuids = [self.world.uuid(gpu) for gpu in range(len(cards))]
        self.scheduler.obey(Open(0, self.start_s, {uuid: [] for uuid in uuids}))

    def run(self, duration_s):
        self.clock.sleep(duration_s)

    def stop(self):
        self.end_s = self.clock.time_s
        self.scheduler.obey(Close(0, self.end_s, self.end_s + 1.2))
        self.run(1.3)


def spool_bytes(sampler):
    """The size of all the files in a sampler's directory."""
    return sum(path.stat().st_size for path in Path(sampler.index.directory).iterdir())


def read_result(directory, start_s, end_s, phases=()):
    index = SpoolIndex(str(directory))
    index.refresh()
    profiles = {
        board.uuid: {
            one: choose_profile(board.name, one, None) for one in index.hello.sources[board.uuid]
        }
        for board in index.hello.boards
    }
    windows_s = np.array([(start_s, end_s), *(phase[1:] for phase in phases)])
    readers = [TraceReader(index, b.uuid, profiles, start_s, windows_s) for b in index.hello.boards]
    return summarise(read_traces(readers, end_s + 2), start_s, end_s, phases)
