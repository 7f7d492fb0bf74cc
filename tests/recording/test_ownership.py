"""Which measurements get the labels and counts of a thread or a task."""

import asyncio
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

import gpuenergy_magic as ge
from gpuenergy_magic.measurement import recording_of, result_of
from gpuenergy_magic.results.combine import combine
from gpuenergy_magic.system.clock import sleep

pytestmark = pytest.mark.usefixtures("fake_time", "world")


def counts(*measurements):
    return [m.work.count if m.work else 0 for m in measurements]


def added_up(*measurements):
    return combine([result_of(m) for m in measurements]).work.count


def in_thread(work):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


def two_trials():
    """Run trials that count 1 and 2, while both are open."""
    together = threading.Barrier(2, timeout=60)

    def trial(amount):
        with ge.measure() as m:
            together.wait()
            ge.label(f"trial {amount}")
            ge.count(amount)
            sleep(0.1)
            together.wait()
        return m

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(trial, (1, 2)))


def study():
    with ge.measure() as outer:
        trials = two_trials()
    return outer, *trials


async def study_in_a_cell():
    return study()


def test_trials_side_by_side_keep_their_own_labels_and_counts():
    trials = two_trials()
    assert counts(*trials) == [1, 2]
    assert [set(m.by_label) - {""} for m in trials] == [{"trial 1"}, {"trial 2"}]
    assert [m.nested_work for m in trials] == [[], []]


@pytest.mark.parametrize(
    "run", [study, lambda: in_thread(study), lambda: asyncio.run(study_in_a_cell())]
)
def test_a_measurement_around_a_thread_pool_gets_all(run):
    measurements = run()
    assert counts(*measurements) == [3, 1, 2]
    assert (added_up(*measurements), added_up(*measurements[1:])) == (3, 3)


def test_a_thread_with_no_measurement_counts_for_all_and_a_total_has_it_once():
    with ThreadPoolExecutor(1) as worker:
        first = worker.submit(ge.measure().start).result()
        with ge.measure() as later:
            sleep(0.1)
            worker.submit(ge.count, 1).result()
            ge.count(10)
            in_thread(lambda: ge.count(100))
        first.stop()
        worker.submit(ge.count, 1000).result()
    assert (counts(first, later), added_up(first, later)) == ([101, 110], 111)


@pytest.mark.parametrize("share", [False, True])
def test_tasks_and_what_they_hand_on_count_for_their_own(share):
    async def helper(amount):
        ge.count(amount)

    async def trial(amount, own, other):
        async with ge.measure(share=share) as m:
            own.set()
            await other.wait()
            await asyncio.create_task(helper(amount))
            await asyncio.to_thread(ge.count, 10 * amount)
            ge.count(100 * amount)
        return m

    async def main():
        one, two = asyncio.Event(), asyncio.Event()
        with ge.measure() as outer:
            trials = await asyncio.gather(trial(1, one, two), trial(2, two, one))
        return outer, *trials

    assert counts(*asyncio.run(main())) == [333, 111, 222]


def test_a_servers_measurement_in_another_task_gets_the_requests_counts():
    async def lifespan(done):
        with ge.measure() as m:
            await done.wait()
        return m

    async def main():
        server = asyncio.create_task(lifespan(done := asyncio.Event()))
        await asyncio.sleep(0)
        with ge.measure(share=True) as request:
            ge.count(5)
        done.set()
        return await server, request

    assert counts(*asyncio.run(main())) == [5, 5]


def test_a_measurement_left_running_by_a_cell_or_a_thread_gets_everything():
    async def first_cell():
        return ge.measure().start()

    async def second_cell():
        with ge.measure() as own:
            thread = threading.Thread(target=by_thread.start)
            thread.start()
            thread.join()
            ge.count(3)
        return own

    by_cell, by_thread = asyncio.run(first_cell()), ge.measure()
    own = asyncio.run(second_cell())
    assert counts(by_cell.stop(), own, by_thread.stop()) == [3, 3, 3]


def test_a_generators_measurement_may_end_before_one_that_began_later():
    def batches():
        with ge.measure() as m:
            yield m

    inner = next(generator := batches())
    with ge.measure() as later:
        ge.count(1)
        generator.close()
        ge.count(10)
    assert counts(inner, later) == [1, 11]


def test_nested_work_does_not_grow_with_the_inner_measurements():
    with ge.measure() as outer, ge.measure() as middle:
        ge.label("step")
        for _ in range(20):
            with ge.measure():
                ge.count(1)
    assert outer.nested_work == []
    assert [(one.count, one.label, one.also_in) for one in middle.nested_work] == [
        (20, "step", [outer.id])
    ]


def test_a_share_that_is_dropped_is_not_kept_alive():
    window = weakref.ref(recording_of(ge.measure(share=True).start()))
    gc.collect()
    assert window() is None


def reply(amount):
    for _ in range(3):
        sleep(0.05)
        ge.count(amount)
        yield True


def reply_in_block(amount, made):
    with ge.measure(share=True) as m:
        made.append(m)
        yield from reply(amount)


@pytest.mark.parametrize("step", [lambda work: work(), in_thread], ids=["here", "in new threads"])
@pytest.mark.parametrize("decorated", [False, True])
def test_streamed_replies_keep_their_own_counts_wherever_their_steps_run(step, decorated):
    measured, made = ge.measure(share=True)(reply), []
    with ge.measure() as server:
        streams = [measured(n) if decorated else reply_in_block(n, made) for n in (1, 10)]
        for stream in streams * 4:
            step(partial(next, stream, None))
    shares = measured.measurements or made
    assert counts(*shares, server) == [3, 30, 33]
    assert added_up(*shares, server) == 33


def test_an_async_reply_whose_steps_run_in_new_tasks():
    @ge.measure(share=True)
    async def stream(amount):
        for item in reply(amount):
            yield item

    async def serve():
        for one in [stream(1), stream(10)] * 4:
            await asyncio.ensure_future(anext(one, None))

    asyncio.run(serve())
    assert counts(*stream.measurements) == [3, 30]


def test_a_loop_over_a_shared_generator_counts_for_it():
    made = []
    for _ in reply_in_block(1, made):
        ge.count(10)
    assert counts(*made) == [33]


@pytest.mark.parametrize("owned", [False, True])
def test_trials_say_when_they_share_work_that_has_no_owner(owned):
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        trials = [one.submit(ge.measure().start).result() for one in (first, second)]
        if owned:
            first.submit(ge.count, 5).result()
        else:
            in_thread(partial(ge.count, 5))
        first.submit(trials[0].stop).result()
        second.submit(trials[1].stop).result()
    assert ["work_has_no_owner" in m.warning_codes for m in trials] == [not owned] * 2
    assert added_up(*trials) == 5
