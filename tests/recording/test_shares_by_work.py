"""Shares by the work counted, against loads whose causes are known."""

import contextvars

import pytest

import gpuenergy_magic as ge
from gpuenergy_magic.recording.share_pool import SharePool
from gpuenergy_magic.system import clock


class Client:
    """A shared measurement with a context of its own."""

    def __init__(self):
        self._context = contextvars.Context()
        self.m = self._context.run(ge.measure(share=True).start)

    def count(self, amount, unit="output tokens"):
        self._context.run(ge.count, amount, unit)
        return self


def decode(steps, *clients, amounts=None, step_s=0.02):
    for _ in range(steps):
        ge.burn(step_s)
        for client, amount in zip(clients, amounts or [1] * len(clients), strict=True):
            client.count(amount)


def busy_s(world, *clients):
    """Each client's energy, as seconds at full load."""
    return [client.m.energy_j / world.models[0].full_load_w for client in clients]


def test_waiting_costs_nothing(fake_time, world):
    clients = [Client().count(10, "input tokens") for _ in range(3)]
    for client in clients:
        decode(100, client)
        client.m.stop()
    assert busy_s(world, *clients) == pytest.approx([2, 2, 2], rel=0.02)


@pytest.mark.parametrize("every_s", [0.02, 0.5])
def test_streams_share_by_their_rates_however_often_they_count(fake_time, world, every_s):
    quick, slow = Client(), Client()
    decode(round(4 / every_s), quick, slow, amounts=[3, 1], step_s=every_s)
    quick.m.stop()
    decode(round(1 / every_s), slow, step_s=every_s)
    slow.m.stop()
    assert busy_s(world, quick, slow) == pytest.approx([3, 2], rel=0.04)


@pytest.mark.parametrize("when", ["start", "first token", "end"])
@pytest.mark.parametrize("unit", ["input tokens", "output tokens"])
def test_a_long_prompt_pays_for_the_time_that_it_holds_up_others(fake_time, world, when, unit):
    if (when, unit) == ("end", "output tokens"):
        unit = "words"
    other = Client()
    decode(50, other)
    long = Client().count(20_000 * (when == "start"), unit)
    ge.burn(1)
    long.count(20_000 * (when == "first token"), unit).count(1)
    decode(5, other, long)
    long.count(20_000 * (when == "end"), unit).m.stop()
    decode(50, other)
    other.m.stop()
    assert busy_s(world, other, long) == pytest.approx([2.05, 1.05], rel=0.04)


@pytest.mark.parametrize(("amount", "unit"), [(1, "images"), (30, "seconds of audio")])
def test_a_prompt_in_large_units_pays_for_its_time(fake_time, world, amount, unit):
    other = Client()
    decode(50, other)
    long = Client().count(amount, unit)
    ge.burn(1)
    decode(5, other, long.count(1))
    long.m.stop()
    decode(50, other)
    other.m.stop()
    assert busy_s(world, other, long) == pytest.approx([2.05, 1.05], rel=0.04)


def test_a_short_prompt_pays_little_for_waiting_before_the_pace_is_known(fake_time, world):
    first, second = Client().count(5, "input tokens"), Client().count(10, "input tokens")
    decode(100, first)
    decode(50, first, second)
    first.m.stop(), second.m.stop()
    assert busy_s(world, first, second) == pytest.approx([2.5, 0.5], abs=0.1)


@pytest.mark.parametrize("also", [0, 1])
def test_a_request_that_is_cancelled_in_the_queue_pays_only_for_a_prompt(fake_time, world, also):
    served, queued = (Client().count(also, "requests").count(999, "input tokens") for _ in "ab")
    ge.burn(0.1)
    decode(150, served)
    queued.m.stop()
    decode(50, served)
    served.m.stop()
    assert busy_s(world, served, queued) == pytest.approx([4, 0.1], abs=0.05)


def test_a_batch_that_counts_at_its_end_shares_by_the_counts(fake_time, world):
    large, small = Client(), Client()
    ge.burn(4)
    large.count(300).m.stop(), small.count(100).m.stop()
    assert busy_s(world, large, small) == pytest.approx([3, 1], rel=0.02)


def test_requests_that_count_at_their_ends_share_the_time_that_they_overlap(fake_time, world):
    short, long = Client(), Client()
    ge.burn(2)
    short.count(100).m.stop()
    ge.burn(4)
    long.count(300).m.stop()
    assert busy_s(world, short, long) == pytest.approx([1, 5], rel=0.02)


def test_a_queue_that_counts_at_each_end_is_soon_recognised(fake_time, world):
    clients = [Client() for _ in range(8)]
    for client in clients:
        ge.burn(1)
        client.count(100).m.stop()
    assert sum(busy_s(world, *clients)) == pytest.approx(8, rel=0.02)
    # Nothing shows at first that the others were waiting, and they keep what they got then.
    assert busy_s(world, *clients[1:]) == pytest.approx([1.125] * 7, rel=0.03)


def test_one_that_counts_nothing_gets_an_equal_share_beside_others(fake_time, world):
    silent, quick, slow = Client(), Client(), Client()
    decode(150, quick, slow, amounts=[3, 1])
    silent.m.stop(), quick.m.stop(), slow.m.stop()
    assert busy_s(world, silent, quick, slow) == pytest.approx([1, 1.5, 0.5], rel=0.02)


def test_a_stream_and_a_request_that_counts_at_its_end_share_alike(fake_time, world):
    stream, whole = Client(), Client()
    decode(50, stream)
    late = Client()
    decode(100, stream)
    whole.count(150).m.stop(), late.count(100).m.stop(), stream.m.stop()
    assert busy_s(world, stream, whole, late) == pytest.approx([7 / 6, 7 / 6, 2 / 3], rel=0.03)


@pytest.mark.parametrize("counts", [2, 5, 100])
def test_a_request_may_take_a_moment_to_count_at_its_end(fake_time, world, counts):
    stream, whole = Client(), Client()
    decode(150, stream)
    for _ in range(counts):
        whole.count(150 / counts)
        clock.sleep(0.012 / counts)
    whole.m.stop(), stream.m.stop()
    assert busy_s(world, stream, whole) == pytest.approx([1.5, 1.5], rel=0.03)


def test_a_share_is_ready_within_a_second_while_others_go_on(fake_time, world):
    Client().m.stop()
    other = Client()
    for steps in range(1, 20, 2):
        client = Client()
        decode(steps, client, other)
        end_s = clock.now_s()
        assert client.m.stop().energy_j > 0
        assert clock.now_s() - end_s < 1


def test_a_server_at_rest_does_not_ask_the_follower_again_and_again(fake_time, world, monkeypatch):
    client, asked = Client(), []
    decode(50, client)
    assert client.m.stop().energy_j > 0
    monkeypatch.setattr(SharePool, "_hold", lambda *arguments: asked.append(arguments))
    clock.sleep(5)
    assert 10 < len(asked) < 25


def test_a_long_stream_keeps_few_steps(fake_time, world):
    client = Client()
    decode(400, client, step_s=0.1)
    assert len(client.m._source._share.steps.by_unit["output tokens"]) < 130
    client.m.stop()
    assert busy_s(world, client) == pytest.approx([40], rel=0.01)
