"""The real GPU's load, against a made-up CUDA driver."""

import ctypes

import pytest

from gpuenergy_magic.devices import burn
from gpuenergy_magic.errors import GpuEnergyError
from gpuenergy_magic.system.clock import sleep

CONTEXT, COPY_S = 77, 0.001


class Driver:
    """Its copies work only in the primary context. Each other function does nothing."""

    def __init__(self):
        self.stack, self.copies, self.broken = [], 0, False

    def __getattr__(self, function):
        return lambda *_: 0

    def cuDevicePrimaryCtxRetain(self, context, _device):
        context._obj.value = CONTEXT

    def cuCtxPushCurrent_v2(self, context):
        self.stack.append(context.value)

    def cuCtxPopCurrent_v2(self, _context):
        self.stack.pop()

    def cuMemcpyDtoD_v2(self, *_):
        self.copies += 1
        sleep(COPY_S)
        return self.broken or self.stack != [CONTEXT]


@pytest.fixture
def driver(monkeypatch, fake_time):
    made_up = Driver()
    monkeypatch.setattr(ctypes, "CDLL", lambda _name: made_up)
    yield made_up
    burn._copier.cache_clear()


@pytest.mark.parametrize("level", [1, 0.25])
def test_it_copies_for_its_share_of_the_time_and_leaves_no_context_current(driver, level):
    burn.burn(1, level)
    assert driver.copies * COPY_S == pytest.approx(level, abs=0.005)
    assert driver.stack == []


def test_a_failed_copy_is_named_and_leaves_no_context_current(driver):
    driver.broken = True
    with pytest.raises(GpuEnergyError, match="cuMemcpyDtoD_v2"):
        burn.burn(1)
    assert driver.stack == []
