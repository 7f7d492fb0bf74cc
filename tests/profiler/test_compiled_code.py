"""Triton kernels, Inductor's graphs and custom operators.

Triton needs a GPU, so stand-ins with the same private methods run on the CPU.
"""

import random
import runpy
import sys
from types import SimpleNamespace

import pytest

import gpuenergy_magic as ge
from gpuenergy_magic.system import clock

pytestmark = pytest.mark.frameworks

GENERATED = """
assert_size_stride = None
def call(kernel, *arguments):
    # Topologically Sorted Source Nodes: [linear, gelu], Original ATen: [aten.view, aten.add, aten.gelu]
    stream0 = 0
    kernel.run(*arguments, stream=stream0)
"""  # noqa: E501


@pytest.fixture
def kernels(torch, monkeypatch, tmp_path):
    """Stand-ins for Triton's and Inductor's classes, and `call`, which Inductor might write."""
    from torch.utils._python_dispatch import _disable_current_modes

    class JITFunction:
        def __init__(self, function, ttir=""):
            code = function.__code__
            self.function, self.__name__, self.asm = function, function.__name__, {"ttir": ttir}
            self.arg_names = code.co_varnames[: code.co_argcount]

        def run(self, *args, grid=(1,), warmup=False):
            if not warmup:
                with _disable_current_modes(), torch.no_grad():
                    self.function(*args)
            return self

    class CachingAutotuner:
        custom_kernel, inductor_meta, mutated_arg_names = False, None, ()

        def __init__(self, function):
            self.fn = JITFunction(function)

        def run(self, *args, stream):
            self.fn.run(*args)

    class CUDAGraphTreeManager:
        def _run(self, inputs, function_id):
            with _disable_current_modes():
                return self.ids_to_funcs[function_id].model(inputs)

    for name, kind in {
        "triton.runtime.jit": JITFunction,
        "torch._inductor.runtime.triton_heuristics": CachingAutotuner,
        "torch._inductor.cudagraph_trees": CUDAGraphTreeManager,
    }.items():
        monkeypatch.setitem(sys.modules, name, SimpleNamespace(**{kind.__name__: kind}))
    (tmp_path / "generated.py").write_text(GENERATED)
    call = runpy.run_path(str(tmp_path / "generated.py"))["call"]
    return SimpleNamespace(
        own=JITFunction, inductor=CachingAutotuner, graphs=CUDAGraphTreeManager, call=call
    )


def profiled(step, model=None):
    """The stand-ins do not load the simulated GPU, so the step also waits."""
    return ge.profile(lambda: (step(), clock.sleep(0.05)), model, number=3, runs=2)


def reasons(found):
    return {one.name: one.reason for one in found.operators}


def test_the_hooks_exist_in_the_pytorch_that_we_test(torch):
    from torch._inductor.cudagraph_trees import CUDAGraphTreeManager
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    assert "stream" in CachingAutotuner.run.__code__.co_varnames
    assert CUDAGraphTreeManager._run.__code__.co_varnames[1:3] == ("new_inputs", "function_id")


def test_a_fused_kernel_is_named_placed_and_replayed_on_copies(torch, kernels):
    def triton_poi_fused_add_gelu_0(in_out_ptr0, in_ptr0, out_ptr0):
        out_ptr0.add_(1), in_out_ptr0.add_(1)

    model = torch.nn.Sequential(torch.nn.Tanh(), torch.nn.Linear(600, 600))
    kernel, (first, second) = kernels.inductor(triton_poi_fused_add_gelu_0), torch.zeros(2, 1 << 19)
    run = kernels.inductor.run
    found = profiled(lambda: kernels.call(kernel, first, model[1].bias, second), model)
    (part,) = found.parts
    assert (part.operator, part.module, part.reason) == ("fused(gelu, add)", "1", "")
    assert first.unique().tolist() == second.unique().tolist() == [found.executions]
    assert kernels.inductor.run is run


def test_a_users_kernel_may_write_past_its_view_and_move_its_own_position(torch, kernels):
    def append(start, length, seed):
        start.as_strided((9,), (1,))[length.item()] = 1
        length.add_(1)

    log, length, kernel = torch.zeros(9), torch.zeros(1, dtype=torch.int32), kernels.own(append)
    found = profiled(lambda: kernel.run(log[:1], length, length.item(), warmup=False))
    assert reasons(found)["append"] == ""
    assert (log.tolist(), length.item()) == ([1] * 8 + [0], 8)


def test_a_kernel_that_follows_pointers_is_never_run_again(torch, kernels):
    runs, table = [], torch.zeros(4)
    kernel = kernels.own(lambda pointers: runs.append(1), ttir="%0 = tt.int_to_ptr %1")
    found = profiled(lambda: kernel.run(table, warmup=False))
    assert (reasons(found), len(runs)) == ({"<lambda>": "it follows pointers"}, found.executions)


def test_the_kernels_of_a_graph_are_watched_outside_it(torch, kernels):
    manager, a = kernels.graphs(), torch.randn(256, 256)
    manager.ids_to_funcs = {7: SimpleNamespace(model=lambda inputs: inputs[0].exp())}
    assert reasons(profiled(lambda: manager._run([a], 7))) == {"exp": ""}


def test_a_hook_that_has_changed_does_not_break_the_step(torch, kernels):
    total, kernel = torch.zeros(4), kernels.inductor(lambda out_ptr0: out_ptr0.add_(1))
    del kernels.inductor.mutated_arg_names, sys.modules["triton.runtime.jit"].JITFunction
    kernels.graphs._run = lambda self, inputs: kernels.call(kernel, *inputs)
    found = profiled(lambda: (kernels.graphs()._run([total]), total.exp()))
    assert (reasons(found), total[0]) == ({"exp": ""}, found.executions)


def test_a_custom_operator_that_declares_its_writes_is_replayed(torch):
    @torch.library.custom_op("energy_test::count", mutates_args=["total"])
    def count(total: torch.Tensor, undeclared: torch.Tensor) -> None:
        total.add_(1), undeclared.add_(random.random())

    total, undeclared = torch.zeros(2, 1 << 19)
    random.seed(0)
    found = profiled(lambda: count(total, undeclared))
    assert (reasons(found), total[0]) == ({"energy_test::count": ""}, found.executions)
    random.seed(0)
    assert undeclared[0] == pytest.approx(sum(random.random() for _ in range(found.executions)))


def test_a_fused_kernel_that_overwrites_its_input_does_not_wear_it_down(torch, kernels):
    from gpuenergy_magic.profiler.attribution import CallGroup
    from gpuenergy_magic.profiler.compiled_code import watching
    from gpuenergy_magic.profiler.replay_inputs import rotation_of

    kernel, calls = kernels.inductor(lambda in_out_ptr0: in_out_ptr0.mul_(0.5)), []
    values = torch.ones(16)
    with watching(calls.append, leave_graphs=True):
        kernels.call(kernel, values)
    rotation = rotation_of(calls[0], CallGroup("", "", uncached={0}), lambda _: True, 64, 1 << 20)
    for _ in range(1000):
        rotation.launch()
    assert [call.args[0].min() >= 0.5**8 for call in rotation.calls] == [True] * 2
    assert (values.min(), rotation.share) == (1, 1 + 1 / 8)


def test_compiled_calls_go_to_the_modules_of_their_weights_and_data(torch, kernels):
    nn, mm = torch.nn, torch.mm
    model = nn.ModuleDict({"mlp": nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64))})
    (up, down), rows = (layer.weight for layer in model.mlp), torch.randn(64, 64)

    class Compiled(torch.autograd.Function):
        @staticmethod
        def forward(context, rows):
            context.hidden = hidden = mm(rows, up.clone()).add_(model.mlp[0].bias).tanh()
            return mm(hidden, down)

        @staticmethod
        def backward(context, gradient):
            return torch.sub(gradient, context.hidden)  # as the gradient of `down` would read

    def step():
        Compiled.apply(rows.requires_grad_()).backward(torch.ones(64, 64))

    found = profiled(lambda: kernels.call(SimpleNamespace(run=lambda stream: step())), model)
    places = {(part.operator, part.module) for part in found.parts}
    assert places >= {("clone", "mlp.0"), ("mm", "mlp.0"), ("tanh", "mlp"), ("mm", "mlp.1")}
    assert ("sub", "mlp.1") in places
