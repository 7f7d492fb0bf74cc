"""Calibrating a card that gives impossible readings."""

from types import SimpleNamespace

from gpuenergy_magic.devices.backends import open_backend
from gpuenergy_magic.devices.simulated.simulated_device import SimulatedDevice
from gpuenergy_magic.sensors.bursts import record
from gpuenergy_magic.sensors.calibration import choose_cards
from gpuenergy_magic.system.clock import now_s


def test_impossible_readings_reach_neither_the_fit_nor_the_check(fake_time, world, monkeypatch):
    def sensed_w(_device, _sensor, tick):
        return (100_000 + tick % 7 if tick % 5 else 2**32 - 1) / 1e3

    status = SimulatedDevice(world, 0).status()._replace(utilization_pct=2**32)
    monkeypatch.setattr(SimulatedDevice, "_sensed_w", sensed_w)
    monkeypatch.setattr(SimulatedDevice, "status", lambda _: status)
    driver = open_backend(str(world.directory))
    (board,) = choose_cards(driver, None)
    bursts_s = [(now_s(), now_s())]
    load = SimpleNamespace(start=lambda _: None, bursts_s=lambda: bursts_s, stop=lambda: None)
    observed = record(driver, board, load, lambda _: None)
    assert [round(max(w for *_, w in rows)) for rows in observed.sources.values()] == [100] * 3
