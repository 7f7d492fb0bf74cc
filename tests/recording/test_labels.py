"""`label` as a statement, a block and a decorator, here and from other processes."""

import asyncio
import itertools
import random
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import replace

import pytest

import gpuenergy_magic as ge
from gpuenergy_magic.recording.final_result import phases_of
from gpuenergy_magic.recording.marks import Marks
from gpuenergy_magic.recording.marks_file import MarksReader, change_line, label_line, send
from gpuenergy_magic.report.result_view import label_advice
from gpuenergy_magic.system.clock import sleep
from tests.cli.commands import gpuenergy, python


def labels(m):
    return [phase.label for phase in m.phases]


def test_a_block_brings_back_the_label_before_it_even_after_an_error(fake_time, world):
    with ge.measure() as m:
        ge.label("epoch")
        sleep(0.2)
        with ge.label("step"):
            with pytest.raises(KeyError), ge.label("forward"):  # noqa: PT012
                ge.label("attention")
                raise KeyError
            sleep(0.2)
        sleep(0.2)
    assert labels(m) == ["epoch", "step", "forward", "attention", "step", "epoch"]


def test_each_measurement_gets_its_own_label_back(fake_time, world):
    with ge.measure() as outer:
        ge.label("outer")
        with ge.measure() as inner:
            with ge.label("both"):
                sleep(0.1)
            sleep(0.1)
    assert (labels(outer), labels(inner)) == (["outer", "both", "outer"], ["both", ""])


def test_a_decorator_labels_calls_and_not_the_definition(fake_time, world):
    with ge.measure() as m:
        ge.label("main")

        @ge.label("fit")
        def fit(depth):
            """Its own words."""
            sleep(0.1)
            return depth and fit(depth - 1) + 1

        @ge.label("serve")
        async def serve():
            sleep(0.1)
            return "served"

        ge.count(5, "rows")
        assert (fit(1), asyncio.run(serve()), fit.__doc__) == (1, "served", "Its own words.")
    assert labels(m) == ["main", "fit", "fit", "fit", "main", "serve", "main"]
    assert m.by_label["serve"].duration_s == pytest.approx(0.1)
    assert m.by_label["main"].work.count == 5


def test_blocks_that_end_out_of_order_leave_no_label_behind(fake_time, world):
    with ge.measure() as m:
        ge.label("main")
        (first := ge.label("a")).__enter__()
        (second := ge.label("b")).__enter__()
        first.__exit__(None, None, None)
        second.__exit__(None, None, None)
        sleep(0.1)
    assert labels(m) == ["main", "a", "b", "main"]
    assert m.warning_codes == ["labels_interleave"]


@pytest.mark.parametrize("ranks", [2, 8])
def test_the_blocks_of_ranks_leave_no_label_behind_however_their_lines_mix(tmp_path, ranks):
    clock_s = itertools.count(1)

    def writer():
        """A decorator and two blocks. Others may run between dating a line and writing it."""
        for text in ("decorated", "eval", "eval"):
            time_s = next(clock_s)
            yield
            send(reader.path, label_line(time_s, text))
            for change in ("hold", "release") if text == "eval" else ("withdraw",):
                line = change_line(change, time_s, next(clock_s))
                yield
                send(reader.path, line)
                reader.read()
                if change == "hold":
                    assert marks.current.text == "eval"
                    assert last_phase() in ("eval", "decorated")  # which is yet to be withdrawn
        yield

    def last_phase():
        return list(phases_of(marks, 0.0, 1e9))[-1].label

    for seed in range(150):
        marks, turns = Marks(), [*range(ranks)] * 9
        reader = MarksReader(str(tmp_path / str(seed)), marks, marks)
        marks.add(0.0, "train")
        random.Random(seed).shuffle(turns)
        writers = [writer() for _ in range(ranks)]
        for rank in turns:
            next(writers[rank])
        assert marks.current.text == last_phase() == "train"


def test_ranks_that_label_at_the_very_same_time_are_told_apart(tmp_path, monkeypatch):
    marks, lines = Marks(), []
    reader = MarksReader(str(tmp_path / "marks"), marks, marks)
    marks.add(0.0, "train")
    for pid in (11, 12):
        with monkeypatch.context() as rank:
            rank.setattr("os.getpid", lambda pid=pid: pid)
            changes = [change_line("hold", 1, 2), change_line("release", 1, 3)]
            lines.append([label_line(1, "eval"), *changes])
    for line in itertools.chain(*zip(*lines, strict=True)):
        send(reader.path, line)
    reader.read()
    assert list(phases_of(marks, 0.0, 9.0))[-1] == ("train", pytest.approx(3), 9)


def test_a_label_made_during_one_measurement_is_a_block_in_the_next(fake_time, world):
    with ge.measure():
        step = ge.label("step")
    with ge.measure() as m, step:
        sleep(0.1)
    assert m.by_label["step"].duration_s == pytest.approx(0.1, abs=0.01)


def test_a_label_that_waits_for_its_block_is_not_left_behind(fake_time, world):
    with ge.measure() as m:
        ge.label("main")
        first = ge.label("a")
        with ge.label("b"), first:  # as when another thread's block begins in between
            sleep(0.1)
        sleep(0.1)
    assert labels(m)[-1] == "main"


def test_ranks_that_are_in_blocks_of_one_label_get_no_warning(fake_time, world):
    with ge.measure() as m:
        ge.label("train")
        (first := ge.label("eval")).__enter__()
        with ge.label("eval"):
            first.__exit__(None, None, None)
        sleep(0.1)
    assert (labels(m)[-1], m.warning_codes) == ("train", [])


def test_one_label_can_be_entered_again_and_again(fake_time, world):
    step = ge.label("step")
    with ge.measure() as m:
        for _ in range(2):
            with step:
                sleep(0.1)
            sleep(0.1)
    assert labels(m) == ["step", "", "step", ""]


def test_misuse_is_refused_and_the_statement_still_counts_as_nothing():
    assert (ge.label("a") or "went on") == "went on"
    with pytest.raises(ge.GpuEnergyError, match="not 'event'"):
        ge.label("a", sync="event")
    with pytest.raises(ge.GpuEnergyError, match="generator"):
        ge.label("a")(lambda: (yield))


def serve():
    with ge.label("prefill"):
        ge.burn(0.03)
        ge.count(600, "tokens")
    with ge.label("decode"):
        ge.burn(0.017, 0.4)
        ge.count(10, "tokens")


def test_counts_go_to_the_current_label_and_are_saved(fake_time, world, tmp_path):
    with ge.measure() as m:
        for _ in range(60):
            serve()
    m.save(tmp_path / "m.json")
    for found in (m, ge.load(tmp_path / "m.json")):
        assert found.work.count == 60 * 610
        assert found.by_label["prefill"].energy_per_unit_j == pytest.approx(0.034, rel=0.03)
        assert found.by_label["decode"].energy_per_unit_j == pytest.approx(0.539, rel=0.05)
        assert "Energy per token" in repr(found)
        assert "estimated together" in found.methods()


def test_a_repeat_gives_each_label_for_one_execution(fake_time, world, tmp_path):
    repeated = ge.repeat(serve, runs=4, quiet=True)
    repeated.save(tmp_path / "r.json")
    found = ge.load(tmp_path / "r.json").by_label
    assert found == repeated.by_label
    assert (found["decode"].count, found["decode"].work.count) == (1, 10)
    assert abs(found["decode"].energy_j - 5.39) < found["decode"].uncertainty_j < 0.6
    assert sum(one.energy_j for one in found.values()) == pytest.approx(repeated.energy_j)
    assert "\n  decode " in repr(repeated)


def test_counts_too_large_to_add_are_a_warning(fake_time, world):
    with ge.measure() as m:
        ge.count(1e308)
        ge.count(1e308)
    assert (m.work.count, m.warning_codes) == (1e308, ["count_unusable"])


def test_packed_marks_keep_their_labels_and_counts(fake_time, world):
    with ge.measure() as m:
        for step in range(13_000):
            ge.label("ab"[step % 2])
            ge.count(step % 2)
        sleep(0.1)
    assert [(one.count, one.work and one.work.count) for one in m.by_label.values()] == [
        (6500, None),
        (6500, 6500),
    ]


WORKERS = """
import multiprocessing, sys, time
import gpuenergy_magic as ge

def work(name):
    ge.count(1, "rows")
    with ge.label(name):
        ge.count(10, "rows")
        time.sleep(0.05)

if __name__ == "__main__":
    with multiprocessing.get_context(sys.argv[1]).Pool(1) as pool:
        pool.apply(work, ["too early"])
        with ge.measure() as m:
            ge.label("main")
            pool.apply(work, ["worker"])
            time.sleep(0.05)
        pool.apply(work, ["too late"])
    named = {label: usage.work.count for label, usage in m.by_label.items() if label}
    print([p.label for p in m.phases if p.label], m.work.count, list(named.values()))
"""


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_labels_and_counts_arrive_from_a_pool_that_was_started_earlier(world, tmp_path, method):
    (script := tmp_path / "workers.py").write_text(WORKERS)
    output = subprocess.check_output([sys.executable, script, method], text=True)
    assert output == "['main', 'worker', 'main'] 11.0 [1.0, 10.0]\n"


def under_run(tmp_path, *command):
    assert gpuenergy("run", "--save", tmp_path / "m.json", "--", *command).returncode == 0
    return ge.load(tmp_path / "m.json")


def test_blocks_decorators_counts_and_long_labels_reach_a_run(world, tmp_path):
    code = """
@ge.label("é" * 3000)
def work():
    ge.count(7, "rows")
    time.sleep(0.05)
os.system('echo shell >> $GPUENERGY_MARKS'); time.sleep(0.5)
work()
"""
    m = under_run(tmp_path, *python(code))
    assert labels(m) == ["", "shell", "é" * 2048, "shell"]
    assert m.by_label["é" * 2048].work.count == 7


def test_a_rank_that_lags_counts_under_its_own_label(world, tmp_path):
    code = """
import multiprocessing
meet = multiprocessing.Barrier(2).wait
is_late = not os.fork()
ge.label("train")
for epoch in range(2):
    meet()
    if is_late: meet()
    ge.count(100, "tokens")
    with ge.label("eval"):
        if not is_late: meet()
        meet()
        ge.count(1, "tokens")
os._exit(0) if is_late else os.wait()
"""
    m = under_run(tmp_path, *python(code))
    assert [m.by_label[name].work.count for name in ("train", "eval")] == [400, 4]


def test_another_programs_counts_go_to_the_current_label(tmp_path):
    marks = Marks()
    reader = MarksReader(str(tmp_path / "marks"), marks, marks)
    lines = ['@1.500000 "a"', '@2.250000 "b"', "c", '@count 5 3.500000 "rows"', '@count 2 "rows"']
    (tmp_path / "marks").write_text("\n".join(lines))
    reader.finish()
    assert marks.totals() == [("c", "rows", 7, ())]


def test_a_flood_of_marks_and_a_last_one_with_no_newline_are_kept(world, tmp_path):
    script = 'seq 30000 >> "$GPUENERGY_MARKS"; printf last >> "$GPUENERGY_MARKS"'
    assert [one for one in labels(under_run(tmp_path, "sh", "-c", script)) if one] == [
        *map(str, range(1, 30_001)),
        "last",
    ]


def test_a_repeat_says_when_a_label_carries_into_the_next_execution(fake_time, world):
    def body():
        ge.burn(0.1)
        ge.label("rest")
        sleep(0.1)

    assert "label_carries_over" in ge.repeat(body, number=3, runs=2, quiet=True).warning_codes
    assert "label_carries_over" not in ge.repeat(body, number=1, runs=2, quiet=True).warning_codes
    assert "label_carries_over" not in ge.repeat(serve, number=3, runs=2, quiet=True).warning_codes


def test_static_and_class_methods_can_be_decorated_and_a_class_cannot(fake_time, world):
    class Model:
        @ge.label("static")
        @staticmethod
        def double(number):
            return 2 * number

        @ge.label("class")
        @classmethod
        def name(cls):
            return cls.__name__

    with ge.measure() as m:
        assert (Model().double(2), Model().name()) == (4, "Model")
        ge.count(1e-320)
        sleep(0.1)
    assert (labels(m), m.warning_codes) == (["static", "", "class", ""], ["count_unusable"])
    with pytest.raises(ge.GpuEnergyError, match="a class"):
        ge.label("a")(Model)


def test_the_moments_between_blocks_draw_no_advice(fake_time, world):
    with ge.measure() as m:
        sleep(0.6)
        for _ in range(60):
            serve()
            sleep(0.0003)
    blurred = replace(m.by_label[""], uncertainty_j=1e3)
    assert label_advice(m.by_label | {"": blurred}, m.duration_s) == ""
    assert "too short" in label_advice(m.by_label | {"other": blurred}, m.duration_s)


def test_blocks_nested_ten_thousand_deep_each_bring_their_label_back(fake_time, world):
    with ge.measure() as m, ExitStack() as blocks:
        for depth in range(10_000):
            blocks.enter_context(ge.label("ab"[depth % 2]))
            blocks.callback(ge.count, 1 + depth % 2)
        sleep(0.1)
    assert (m.by_label["a"].work.count, m.by_label["b"].work.count) == (5000, 10_000)


@pytest.mark.frameworks
@pytest.mark.parametrize("call", [ge.label, ge.count])
def test_one_compiled_graph_refuses_labels_and_counts_by_name(call):
    import torch

    def step(x):
        call(1)
        return x + 1

    torch.compiler.reset()
    with pytest.raises(Exception, match="Call them outside the compiled function"):
        torch.compile(step, fullgraph=True, backend="eager")(torch.ones(2))


@pytest.mark.frameworks
def test_labels_and_counts_work_at_each_call_of_a_compiled_function(world):
    import torch

    @torch.compile(backend="eager")
    def step(x):
        with ge.label("step"):
            ge.count(2)
            return x + 1

    with ge.measure() as m:
        for _ in range(3):
            step(torch.ones(2))
    assert (m.by_label["step"].count, m.by_label["step"].work.count) == (3, 6)
