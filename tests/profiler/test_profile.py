"""Whole profiles of PyTorch steps. The simulated GPU's rule gives the true figures."""

import sys

import pytest

import gpuenergy_magic as ge
from gpuenergy_magic.devices.simulated.cards import Card
from gpuenergy_magic.system import clock

pytestmark = pytest.mark.frameworks

QUICK = {"number": 3, "runs": 2}
IDLE_W, FULL_LOAD_W = 75, 680


def named(costs):
    return {cost.name: cost for cost in costs}


def test_each_operator_gets_its_true_energy_and_the_parts_add_up(torch):
    a, big = torch.randn(512, 512), torch.randn(1 << 21)

    def step():
        a @ a, a.t() @ a, big.exp()
        clock.sleep(0.01)

    found = ge.profile(step, number=50, runs=2)
    mm, exp = found.operators
    arithmetic_s, memory_s = 2 * 512**3 / 5e10, 5e-6 + 3 * a.nbytes / 4e9
    above_j = (FULL_LOAD_W - IDLE_W) * (arithmetic_s + 0.3 * memory_s)
    assert (mm.name, mm.calls, exp.name, exp.calls) == ("mm", 2, "exp", 1)
    assert mm.duration_s == pytest.approx(2 * (arithmetic_s + memory_s))
    assert mm.energy_j == pytest.approx(2 * above_j + IDLE_W * mm.duration_s, rel=0.02)
    assert exp.mean_power_w == pytest.approx(IDLE_W + 0.3 * (FULL_LOAD_W - IDLE_W), rel=0.02)
    assert (found.idle_s, found.idle_j) == pytest.approx((0.01, 0.01 * IDLE_W), rel=0.02)
    parts_j = mm.energy_j + exp.energy_j + found.idle_j
    assert parts_j + found.unexplained_j == pytest.approx(found.energy_j)
    assert abs(found.unexplained_j) < 0.02 * found.energy_j
    assert (found.modules, found.warnings, found.simulated) == ([], [], True)


def test_energy_that_no_operator_explains_stays_unexplained(torch):
    a = torch.randn(512, 512)
    found = ge.profile(lambda: (a @ a, ge.burn(0.01)), number=50, runs=2)
    assert found.unexplained_j == pytest.approx(0.01 * (FULL_LOAD_W - IDLE_W), rel=0.03)
    assert found.warning_codes == ["parts_do_not_add_up"]


def test_modules_get_their_forward_and_backward_passes(torch, training):
    nn = torch.nn
    shared = nn.Tanh()
    inner = nn.Sequential(nn.Linear(256, 1024), shared, nn.Linear(1024, 64), shared)
    model = nn.Sequential(nn.Linear(64, 256), inner)
    found = ge.profile(training(model, torch.randn(128, 64))[0], model, **QUICK)
    modules = named(found.modules)
    assert list(modules)[:3] == ["", "1", "1.0"]
    assert (modules["1.0"].kind, modules["1.0"].calls, modules["1.1"].calls) == ("Linear", 1, 2)
    products = [(p.module, p.stage, p.operator) for p in found.parts if "mm" in p.operator]
    # The first layer's input needs no gradient.
    assert sorted(products) == sorted(
        [(name, "forward", "addmm") for name in ("0", "1.0", "1.2")]
        + [(name, "backward", "mm") for name in ("0", "1.0", "1.0", "1.2", "1.2")]
    )
    wide = modules["1.0"]
    assert wide.backward.energy_j == pytest.approx(2 * wide.forward.energy_j, rel=0.1)
    assert wide.forward.energy_j + wide.backward.energy_j == pytest.approx(wide.energy_j)
    assert modules[""].energy_j == pytest.approx(modules["0"].energy_j + modules["1"].energy_j)
    outside = {(p.stage, p.operator) for p in found.parts if p.module is None}
    assert {("forward", "mean"), ("backward", "div"), ("optimizer", "addcdiv_")} <= outside


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoints_second_forward_pass_counts_as_backward(torch, reentrant):
    from torch.utils.checkpoint import checkpoint

    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Tanh())
    rows = torch.randn(8, 64, requires_grad=True)
    found = ge.profile(
        lambda: checkpoint(model, rows, use_reentrant=reentrant).sum().backward(), model, **QUICK
    )
    own = {(p.stage, p.operator) for p in found.parts if p.module == "0"}
    assert {("forward", "addmm"), ("backward", "addmm"), ("backward", "mm")} <= own
    assert named(found.modules)["0"].calls == 1


@pytest.mark.parametrize("options", [{"foreach": False}, {"foreach": True}, {"fused": True}])
def test_replay_leaves_all_state_as_plain_executions_do(torch, training, options):
    def outcome(execute):
        nn = torch.nn
        torch.manual_seed(1)
        layers = nn.Linear(32, 32), nn.BatchNorm1d(32), nn.Dropout(), nn.RReLU(), nn.ReLU(True)
        model, own, noise = nn.Sequential(*layers), torch.Generator(), torch.zeros(16, 64)
        step, optimizer = training(model, noise[:, ::2], **options)

        def noisy_step():
            noise[:, ::2].add_(torch.rand(16, 32, generator=own))
            torch.mul(noise, 0.9, out=noise)
            step()

        execute(noisy_step)
        moments = [value for state in optimizer.state.values() for value in state.values()]
        gradients = [weight.grad for weight in model.parameters()]
        random = [torch.get_rng_state(), own.get_state()]
        return [*model.state_dict().values(), *gradients, *moments, *random, noise]

    found = []
    profiled = outcome(lambda step: found.append(ge.profile(step, **QUICK)))
    plain = outcome(lambda step: [step() for _ in range(3 * 2 + 2)])
    assert found[0].executions == 3 * 2 + 2
    assert [part.reason for part in found[0].parts if part.reason] == []
    assert all(torch.equal(*pair) for pair in zip(profiled, plain, strict=True))


def test_no_tensor_outlives_its_place_in_the_step(torch):
    import weakref

    model, alive = torch.nn.Linear(64, 64), []

    @torch.no_grad()
    def step():
        rows = torch.randn(64, 64)
        gone = [weakref.ref(rows), weakref.ref(model(rows))]
        del rows
        alive.extend(tensor() is not None for tensor in gone)

    assert ge.profile(step, model, **QUICK).modules
    assert alive == [False] * 16


def test_a_custom_operator_is_estimated_and_never_run_again(torch):
    runs, a = [], torch.randn(512, 512)
    library = torch.library.Library("energy_test", "FRAGMENT")
    library.define("counted(Tensor x) -> Tensor")
    library.impl("counted", lambda x: runs.append(1) or x.clone(), "CPU")
    found = ge.profile(lambda: torch.ops.energy_test.counted(a @ a), **QUICK)
    mm, custom = found.operators
    assert len(runs) == found.executions
    assert (custom.name, custom.reason) == ("energy_test::counted", "custom operator")
    assert (custom.estimated, custom.uncertainty_j, mm.estimated) == (True, None, False)
    assert custom.duration_s == pytest.approx(5e-6 + 2 * a.nbytes / 4e9)
    assert "estimated: custom operator" in repr(found)


def test_a_collective_is_estimated_and_ranks_must_agree_on_the_count(torch, monkeypatch):
    distributed, a = torch.distributed, torch.randn(1 << 16)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        (reduce,) = ge.profile(lambda: distributed.all_reduce(a), **QUICK).operators
        assert (reduce.name, reduce.reason) == ("c10d::allreduce_", "collective")
        monkeypatch.setattr(distributed, "get_world_size", lambda: 2)
        with pytest.raises(ge.GpuEnergyError, match="number=10"):
            ge.profile(lambda: distributed.all_reduce(a))
        monkeypatch.delenv("GPUENERGY_SIMULATE")
        unmeasured = ge.profile(lambda: distributed.all_reduce(a), **QUICK)
        assert (unmeasured.energy_j, unmeasured.executions) == (None, 3 * 2 + 2)
    finally:
        distributed.destroy_process_group()


@pytest.mark.parametrize(
    ("error", "reason"),
    [("OutOfMemoryError", "no memory to replay it"), (None, "its replay failed: broken")],
)
def test_one_failing_replay_costs_only_its_own_figure(torch, monkeypatch, error, reason):
    from gpuenergy_magic.profiler import replay

    def failing(call, *rest, working=replay.rotation_of):
        if call.name == "exp":
            raise getattr(torch, error)() if error else RuntimeError("broken\nat length")
        return working(call, *rest)

    monkeypatch.setattr(replay, "rotation_of", failing)
    a = torch.randn(256, 256)
    found = ge.profile(lambda: (a.exp() @ a).sin(), **QUICK)
    reasons = {one.name: one.reason for one in found.operators}
    assert reasons == {"mm": "", "exp": reason, "sin": ""}


def test_sparse_tensors_and_inference_mode(torch):
    model, rows = torch.nn.Linear(64, 64), torch.randn(64, 64)
    sparse = rows.to_sparse()

    @torch.inference_mode()
    def step():
        torch.mm(sparse, model(rows).relu_())

    found = ge.profile(step, model, **QUICK)
    assert [one.name for one in found.operators if one.estimated] == ["mm"]
    assert named(found.modules)[""].forward.calls == 1


def test_compiled_code_is_not_compiled_again_or_bypassed(torch):
    compilations, runs, a = [], [], torch.randn(64, 64)

    def backend(graph, _inputs):
        compilations.append(graph)
        return lambda *inputs: runs.append(1) or graph(*inputs)

    model = torch.compile(torch.nn.Linear(64, 64), backend=backend, fullgraph=True)
    model(a)
    found = ge.profile(lambda: model(a), model, **QUICK)
    assert (len(compilations), len(runs)) == (1, 1 + found.executions)
    assert [one.name for one in found.operators] == ["addmm"]


def test_the_budget_goes_to_the_longest_and_the_rest_take_their_operators_power(torch):
    large, small = torch.randn(512, 512), torch.randn(64, 64)
    found = ge.profile(lambda: (small @ small, large @ large), budget_s=0.1, **QUICK)
    first, second = found.parts
    assert (first.inputs, first.reason) == ("float32 512×512, 512×512", "")
    assert second.reason == "beyond the budget"
    assert second.mean_power_w == pytest.approx(first.mean_power_w)
    assert "replay_budget_spent" in found.warning_codes


def test_a_step_whose_shapes_change_is_told_so(torch):
    sizes = iter(range(200, 300))
    found = ge.profile(lambda: torch.ones(next(sizes), 999), **QUICK)
    assert [one.reason for one in found.operators] == ["not in every execution"]
    assert "step_varies" in found.warning_codes
    assert found.by_remainder
    assert "The sum is then no check" in repr(found)


def failing_at(execution, error, torch):
    a, count = torch.randn(256, 256), iter(range(1, 99))

    def step():
        a @ a
        if next(count) == execution:
            raise error
        a.exp()

    return step


def test_an_interrupt_keeps_what_was_replayed(torch):
    found = ge.profile(failing_at(8, KeyboardInterrupt, torch), **QUICK)
    assert {one.name: one.reason for one in found.operators} == {"mm": "", "exp": "interrupted"}
    assert (found.interrupted, found.warning_codes) == (True, ["profile_interrupted"])
    assert torch._C._len_torch_dispatch_stack() == 0


def test_a_step_that_fails_only_when_watched_keeps_its_whole_figure(torch):
    found = ge.profile(failing_at(7, ValueError("odd"), torch), **QUICK)
    assert found.energy_j > 0
    assert (found.operators, found.unexplained_j) == ([], None)
    assert "ValueError: odd" in found.warnings[0]
    with pytest.raises(ValueError, match="odd"):
        ge.profile(failing_at(1, ValueError("odd"), torch), **QUICK)


def test_what_it_did_not_see_is_said(torch):
    a = torch.randn(256, 256)
    assert ge.profile(lambda: ge.burn(0.1), **QUICK).warning_codes == ["no_breakdown"]
    unused = torch.nn.Linear(1, 1)
    assert ge.profile(lambda: a @ a, unused, number=99).warning_codes == ["model_not_seen"]
    with pytest.raises(ge.GpuEnergyError, match="not a str"):
        ge.profile(lambda: a @ a, "model")
    with pytest.raises(ge.GpuEnergyError, match="takes a function"):
        ge.profile(unused)


def test_without_a_gpu_one_message_says_so(torch, monkeypatch):
    monkeypatch.delenv("GPUENERGY_SIMULATE")
    found = ge.profile(lambda: torch.ones(1))
    assert (found.energy_j, found.executions, found.warning_codes) == (None, 1, ["not_measured"])


def test_a_slow_sensor_gets_longer_replays(torch, simulate):
    simulate(Card("a100"))
    a = torch.randn(512, 512)
    found = ge.profile(lambda: a @ a, number=150, runs=2)
    assert found.replay_s >= 0.4
    assert abs(found.unexplained_j) < 0.05 * found.energy_j


def test_an_enclosing_measurement_gets_none_of_its_labels(torch):
    a = torch.randn(256, 256)
    with ge.measure() as outer:
        found = ge.profile(lambda: (a @ a, ge.count(10, "rows")), **QUICK)
    assert (outer.phases, found.step.work.count) == ([], 10)


def test_progress_names_the_operator(torch, monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setattr("gpuenergy_magic.studies.study._PROGRESS_INTERVAL_S", 0)
    a = torch.randn(256, 256)
    ge.profile(lambda: (a @ a).exp().sin(), **QUICK)
    assert "Operator 3 of 3: sin…" in capsys.readouterr().err


def test_the_magic_finds_the_model_and_saves(torch, tmp_path, capsys):
    from tests.notebook.shells import running_shell

    with running_shell() as shell:
        shell.user_ns |= {"net": torch.nn.Linear(64, 64), "rows": torch.randn(64, 64)}
        line = f"--label 'a --model b' --model net -n 3 -r 2 -v p --save {tmp_path}/p.json"
        shell.run_cell(f"%%gpuenergy_profile {line}\nout = net(rows)").raise_error()
        found = shell.user_ns["p"]
        assert (found.label, found.modules[0].kind) == ("a --model b", "Linear")
        assert shell.user_ns["out"].shape == (64, 64)
    assert repr(ge.load(tmp_path / "p.json")) in capsys.readouterr().out


def test_many_replays_stay_apart_even_in_a_step_with_labels(torch):
    squares = [torch.randn(size, size) for size in range(100, 160, 2)]

    def step():
        for square in squares:
            for label, operator in (("hot", square.mm), ("cool", square.add)):
                ge.label(label)
                clock.sleep(0.001)
                operator(square)

    found = ge.profile(step, **QUICK)
    cool_w = [part.mean_power_w for part in found.parts if part.operator == "add"]
    assert cool_w == pytest.approx([IDLE_W + 0.3 * (FULL_LOAD_W - IDLE_W)] * 30, rel=0.03)


def test_the_middle_call_of_a_kind_is_replayed_since_the_first_is_often_unusual(torch, monkeypatch):
    from gpuenergy_magic.profiler import replay

    replayed, layers = [], [torch.full((256, 256), float(n)) for n in range(5)]

    def noting(call, *rest, working=replay.rotation_of):
        replayed.append(call.args[0].max())
        return working(call, *rest)

    monkeypatch.setattr(replay, "rotation_of", noting)
    ge.profile(lambda: [layer.neg() for layer in layers], **QUICK)
    assert replayed == [2]


@pytest.fixture
def capped_step(torch, world, monkeypatch):
    """A step that a slow limiter holds back, on a card that rests while torch.profiler starts."""
    from gpuenergy_magic.profiler.simulated_gpu import SimulatedGpu

    def after_a_rest(gpu, working=SimulatedGpu.timeline):
        clock.sleep(5)
        return working(gpu)

    monkeypatch.setattr(SimulatedGpu, "timeline", after_a_rest)
    world.set_limit(0, 250)
    world.add_fault("slow_limiter")
    ge.burn(3)
    a = torch.randn(4096, 4096, device="meta")
    return lambda: a[:64] @ a


def test_a_card_with_a_slow_limiter_is_timed_again_and_is_not_called_idle(capped_step):
    found = ge.profile(capped_step)
    (mm,) = found.operators
    full_clock_s = 2 * 64 * 4096**2 / 5e10 + (2 * 64 + 4096) * 4096 * 4 / 4e9
    assert found.duration_s > 1.3 * full_clock_s
    assert (mm.duration_s, found.idle_s) == pytest.approx((found.duration_s, 0), abs=1e-4)
    assert "time_unexplained" not in found.warning_codes


@pytest.mark.parametrize("counts", [{}, {"number": 10}])
def test_time_that_the_timeline_lacks_is_unexplained_and_never_idle(
    capped_step, monkeypatch, counts
):
    monkeypatch.setattr("gpuenergy_magic.profiler.breakdown._TRIES", 1)
    found = ge.profile(capped_step, **counts)
    assert found.idle_s == pytest.approx(0, abs=1e-6)
    assert found.unexplained_s > 0.2 * found.duration_s
    assert "time_unexplained" in found.warning_codes


def test_idle_time_is_the_gaps_between_kernels(torch):
    a = torch.randn(4096, 4096, device="meta")
    found = ge.profile(lambda: (a[:64] @ a, clock.sleep(0.03)))
    assert (found.idle_s, found.unexplained_s) == pytest.approx((0.03, 0), abs=1e-6)
    assert abs(found.unexplained_j) < 0.02 * found.energy_j


def test_a_repeat_of_the_step_loads_the_simulated_gpu_as_the_profile_did(torch):
    a = torch.randn(4096, 4096, device="meta")
    found, again = ge.profile(step := lambda: a[:64] @ a, **QUICK), ge.repeat(step, **QUICK)
    assert again.energy_j == pytest.approx(found.energy_j, rel=0.05)
    assert not ge.compare(before=found.step, same=again).different


def test_only_like_layers_are_joined_and_the_module_table_adds_up(torch):
    sizes = [(64, 64), (64, 64), (64, 64), (64, 512), (512, 64), (64, 64)]
    layers = torch.nn.ModuleList(torch.nn.Linear(*size) for size in sizes)

    def step():
        for number, layer in enumerate(layers):
            layer(torch.zeros(4096 if number == 5 else 256, layer.in_features))
        clock.sleep(0.002)

    found = ge.profile(step, layers, number=20, runs=2)
    *rows, whole = found._summary().tables[0].rows
    assert {"0-2 (Linear)", "3 (Linear)", "4 (Linear)", "5 (Linear)"} < {row[0] for row in rows}
    total = sum(float(row[1].split()[0]) for row in rows)
    assert total == pytest.approx(float(whole[1].split()[0]), rel=0.005)
