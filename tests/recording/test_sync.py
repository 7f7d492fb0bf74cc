import sys
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

import gpuenergy_magic as ge
from gpuenergy_magic.recording.queued_work import wait_for_gpu


@pytest.fixture
def torch(monkeypatch):
    """Three GPUs, with a context on the second."""
    module = Mock()
    module.cuda.device_count.return_value = 3
    module.cuda.current_device.return_value = 1
    module.cuda.is_current_stream_capturing.return_value = False
    module._C._cuda_hasPrimaryContext = lambda ordinal: ordinal == 1
    monkeypatch.setitem(sys.modules, "torch", module)
    return module


def test_edges_and_labels_wait_only_where_a_context_exists(fake_time, world, torch):
    with ge.measure():
        ge.label("waits")
        ge.label("does not", sync=False)
    assert [call.args for call in torch.cuda.synchronize.call_args_list] == [(1,)] * 3


def test_waiting_can_be_switched_off(fake_time, world, torch):
    with ge.measure(sync=False):
        ge.label("phase")
    torch.cuda.synchronize.assert_not_called()


@pytest.mark.parametrize(
    ("question", "answer"), [("is_initialized", False), ("is_current_stream_capturing", True)]
)
def test_torch_is_left_alone_before_it_starts_and_while_it_captures(torch, question, answer):
    getattr(torch.cuda, question).return_value = answer
    wait_for_gpu()
    torch.cuda.synchronize.assert_not_called()


def test_a_frameworks_error_does_not_end_the_measurement(fake_time, world, torch):
    torch.cuda.synchronize.side_effect = RuntimeError("device-side assert")
    with ge.measure() as m:
        ge.burn(0.05)
    assert m.energy_j > 0


def test_an_interrupt_during_the_wait_still_closes_the_window(fake_time, world, torch):
    m = ge.measure().start()
    ge.burn(0.05)
    torch.cuda.synchronize.side_effect = KeyboardInterrupt
    with pytest.raises(KeyboardInterrupt):
        m.stop()
    assert m.energy_j > 0


@pytest.mark.parametrize("started", [True, False])
def test_jax_is_waited_for_once_it_has_a_backend(monkeypatch, started):
    array = Mock(is_deleted=lambda: False, is_ready=lambda: False)
    monkeypatch.setitem(sys.modules, "jax", SimpleNamespace(live_arrays=lambda: [array]))
    bridge = SimpleNamespace(backends_are_initialized=lambda: started)
    monkeypatch.setitem(sys.modules, "jax._src.xla_bridge", bridge)
    wait_for_gpu()
    assert array.block_until_ready.called == started
