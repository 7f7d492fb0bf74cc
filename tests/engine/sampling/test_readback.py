from concurrent.futures import ThreadPoolExecutor

import pytest

from gpuenergy_magic.engine.sampling import readback
from gpuenergy_magic.engine.simulated.cards import Card
from tests.engine.sampling.offline import Offline, read_result


@pytest.mark.parametrize("at_exit", [False, True])
def test_reading_side_by_side_changes_no_figure(tmp_path, monkeypatch, at_exit):
    host = Offline(tmp_path, [Card()] * 3)
    for gpu in range(3):
        host.world.add_load(gpu, host.start_s + 1, host.start_s + 2 + gpu, 300)
    host.run(5)
    host.stop()

    def figures():
        return [(g.uuid, g.energy_j) for g in read_result(tmp_path, host.start_s, host.end_s).gpus]

    def refuse(*_arguments):
        raise RuntimeError("cannot schedule new futures after interpreter shutdown")

    one_by_one = figures()
    monkeypatch.setattr(readback, "_LONG_S", 0)
    if at_exit:
        monkeypatch.setattr(ThreadPoolExecutor, "submit", refuse)
    assert figures() == one_by_one
