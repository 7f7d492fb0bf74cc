"""The real sampler and read-back on a simulated GPU with a simulated clock, in one process."""

import os
from pathlib import Path

from gpuenergy_magic.engine.analysis import analyse, window_array
from gpuenergy_magic.engine.clock import ManualClock
from gpuenergy_magic.engine.estimate.blocks import ranges_to_keep_s
from gpuenergy_magic.engine.nvml import Driver
from gpuenergy_magic.engine.profiles import choose_profile
from gpuenergy_magic.engine.sampling.client import SpoolIndex
from gpuenergy_magic.engine.sampling.readback import TraceReader, read_traces
from gpuenergy_magic.engine.sampling.scheduler import Scheduler
from gpuenergy_magic.engine.sampling.spool import EventLog
from gpuenergy_magic.engine.simulated.world import World


class Offline:
    """A window on every card, open from `start_s`."""

    def __init__(self, directory, cards):
        self.clock, self.directory = ManualClock(), str(directory)
        self.world = World.create(Path(directory, "world"), cards, self.clock)
        driver = Driver(str(self.world.directory), self.clock)
        self.scheduler = Scheduler(driver, self.directory, EventLog(self.directory), os.getpid())
        self.start_s = self.clock.time_s
        uuids = [self.world.uuid(gpu) for gpu in range(len(cards))]
        self.scheduler.obey({"open": 0, "uuids": uuids, "start_s": self.start_s})

    def run(self, duration_s):
        until_s = self.clock.time_s + duration_s
        while self.clock.time_s < until_s:
            self.clock.time_s = min(max(self.scheduler.step(), self.clock.time_s + 1e-6), until_s)

    def stop(self):
        self.end_s = self.clock.time_s
        self.scheduler.obey({"close": 0, "settle_s": self.end_s + 1.2, "ticks_s": None})
        self.run(1.3)


def read_result(directory, start_s, end_s, phases=()):
    index = SpoolIndex(str(directory))
    index.refresh()

    def readers():
        for board in index.boards:
            source = index.sources[board.uuid]
            profile = source and choose_profile(board.name, source, None)
            keep_s = profile and ranges_to_keep_s(profile, window_array(start_s, end_s, phases))
            yield TraceReader(index, board.uuid, profile, start_s, keep_s)

    return analyse(read_traces(list(readers()), end_s + 2), start_s, end_s, phases)
