"""The pieces that only a real GPU would otherwise exercise, on made-up tensors and events."""

from types import SimpleNamespace

import pytest

from gpuenergy_magic.system import clock

pytestmark = pytest.mark.frameworks

MB = 1 << 20


def census_of(step):
    from gpuenergy_magic.profiler.census import take_census
    from gpuenergy_magic.profiler.simulated_gpu import SimulatedGpu

    census = take_census(step, None, SimulatedGpu(0), lambda _: None)
    return {group.name: group for group in census.groups.values() if group.duration_s}


def rotation(operator, *args, uncached=(), room_bytes=100 * MB):
    from gpuenergy_magic.profiler.attribution import CallGroup
    from gpuenergy_magic.profiler.operator_calls import Call
    from gpuenergy_magic.profiler.replay_inputs import rotation_of

    group = CallGroup("", "", uncached=set(uncached))
    return rotation_of(Call(operator, args, {}), group, lambda _: True, MB, room_bytes)


def test_weights_come_from_memory_and_the_last_result_from_the_cache(torch):
    def decode(weights):
        state = torch.ones(1, 256)
        for weight in weights:
            state = state @ weight

    stack = torch.randn(16, 256, 256)  # each is a quarter of the simulated cache
    assert census_of(lambda: decode(stack))["mm"].uncached == {1}
    assert census_of(lambda: decode([stack[0]] * 16))["mm"].uncached == set()
    assert census_of(lambda: decode(stack[:2]))["mm"].uncached == set()


def test_an_uncached_input_takes_turns_with_copies_that_overflow_the_cache(torch):
    row, weight = torch.randn(1, 256), torch.randn(256, 256).t()
    calls = rotation(torch.ops.aten.mm.default, row, weight, uncached=[1]).calls
    assert len({call.args[0].data_ptr() for call in calls}) == 1
    assert len({call.args[1].data_ptr() for call in calls}) * weight.nbytes == 2 * MB
    assert all(call.args[1].stride() == (1, 256) and call.args[1].equal(weight) for call in calls)
    tight = rotation(torch.ops.aten.mm.default, row, weight, uncached=[1], room_bytes=MB // 2)
    assert len(tight.calls) == 2


def test_an_update_in_place_does_not_wear_its_data_down(torch):
    values = torch.full((8,), 3.0)
    for operator, first in (("mul_", values), ("_foreach_mul_", [values, values])):
        call = rotation(getattr(torch.ops.aten, operator).Scalar, first, 0.5).calls[0]
        results = [call.run() for _ in range(200)]
        assert results[-1][0].flatten()[0] == 1.5
    assert values[0] == 3


def test_an_optimizers_lists_are_cut_to_the_memory_that_is_free(torch):
    weights = [torch.ones(size) for _ in range(8) for size in (MB // 4, 16)]
    sources, scalars = [weight.clone() for weight in weights], [*range(16)]
    cut = rotation(torch.ops.aten._foreach_copy_.default, weights, sources, room_bytes=5 * MB)
    assert sum(tensor.nbytes for tensor in cut.calls[0].tensors) <= 5 * MB
    assert cut.share == pytest.approx(2 / 8, rel=0.01)
    for room_bytes, share in ((2.5 * MB, 2 / 8), (MB / 2, 1 / 8)):
        cut = rotation(
            torch.ops.aten._foreach_mul_.ScalarList, weights, scalars, room_bytes=room_bytes
        )
        assert len(cut.calls[0].run()) == len(cut.calls[0].args[1])
        assert cut.share == pytest.approx(share, rel=0.01)


def test_kernels_go_to_the_call_that_launched_them_or_stand_alone(torch):
    from gpuenergy_magic.profiler.step_gpu import KernelTimeline, busy_time_s

    def event(name, start, end, number, *, link=0, gpu=None, annotation=False):
        kinds = torch.autograd.DeviceType
        facts = {"name": name, "start_ns": start, "end_ns": end, "duration_ns": end - start}
        facts |= {"correlation_id": number, "linked_correlation_id": link, "device_index": gpu}
        facts |= {"device_type": kinds.CPU if gpu is None else kinds.CUDA}
        facts |= {"is_user_annotation": annotation}
        return SimpleNamespace(**{key: lambda value=value: value for key, value in facts.items()})

    timeline = KernelTimeline(0)
    timeline.read(
        [
            event("gpuenergy call 0", 100, 200, 1),
            event("aten::mm", 110, 190, 2),
            event("cudaLaunchKernel", 201, 205, 1, link=2),  # its clock is a little off
            event("void at::native::gemm<4, float>(float*)", 1000, 1500, 1, link=2, gpu=0),
            event("cuLaunchKernel", 300, 310, 2),
            event("triton_poi_fused_0", 1400, 1600, 2, gpu=0),
            event("cudaGraphLaunch", 400, 410, 3),
            event("void (anonymous namespace)::soft(int)", 2000, 2100, 3, gpu=0),
            event("cuLaunchKernel", 50, 60, 4),
            event("Memcpy DtoD (Device -> Device)", 900, 950, 4, gpu=0),
            event("ProfilerStep#1", 900, 2100, 9, gpu=0, annotation=True),
            event("elsewhere", 900, 2100, 5, gpu=1),
        ]
    )
    assert [(kernel.name, kernel.call, kernel.skip_reason) for kernel in timeline.kernels] == [
        ("gemm", 0, ""),
        ("triton_poi_fused_0", 0, "compiled kernel"),
        ("soft", 0, "in a CUDA graph"),
        ("Memcpy DtoD (Device -> Device)", -1, "custom kernel"),
    ]
    assert timeline.other_gpus == {1}
    assert busy_time_s(timeline.kernels) == pytest.approx(750e-9)


@pytest.mark.parametrize(
    ("each_s", "launch_s", "count"), [(1e-3, 0, 52), (1e-6, 1e-3, 80), (0.5, 0, 1)]
)
def test_a_replay_keeps_its_duty_and_its_length(torch, monkeypatch, each_s, launch_s, count):
    from gpuenergy_magic.profiler.step_gpu import StepGpu

    gpu, start_s = object.__new__(StepGpu), clock.now_s()
    monkeypatch.setattr(gpu, "wait", lambda: None)
    done = gpu.keep_busy(lambda: clock.sleep(launch_s), None, each_s, 0.08, 0.65)
    assert done == pytest.approx(count, rel=0.03)
    assert clock.now_s() - start_s == pytest.approx(0.08 if count > 1 else 0, abs=0.004)


def test_watched_kernels_take_their_timed_lengths_and_extra_copies_go_with_what_follows(torch):
    from gpuenergy_magic.profiler.census import _retimed
    from gpuenergy_magic.profiler.step_gpu import Kernel, Timing

    watched = [Kernel("copy", 0, 1, 0), Kernel("mm", 1, 2, 1), Kernel("mm", 3, 4, 2)]
    execution = [("copy", 1), ("mm", 3), ("copy", 9), ("mm", 6)]
    timed = [Kernel(name, 10 * n, length, -1) for n, (name, length) in enumerate(execution * 2)]
    found = _retimed([*watched, Kernel("only when watched", 7, 1, 3)], Timing(timed, 2, 40))
    assert [(one.name, one.call, bool(one.skip_reason)) for one in found] == [
        *(("copy", 0, False), ("mm", 1, False), ("mm", 2, False)),
        *(("copy", 2, True), ("copy", 1, True)),
    ]
    assert [one.duration_s for one in found] == pytest.approx([1, 3, 6, 8.1, 0.9])
