from dataclasses import replace

import pytest

from gpuenergy_magic.clock import sleep
from gpuenergy_magic.meters.simulated.cards import Card
from gpuenergy_magic.notebook import painter
from gpuenergy_magic.notebook.relay import Subject
from gpuenergy_magic.recording.host import find_host
from gpuenergy_magic.recording.watch import Watch


def headlines(rolling_s):
    watch = Watch(find_host())
    subject = Subject(address=watch.address)
    drawing = painter.Painter(replace(subject, rolling_s=rolling_s))
    return lambda: drawing.paint([]).drawing["html"]


@pytest.mark.parametrize("rolling_s", [None, 60.0])
def test_an_old_reading_is_not_shown_as_the_present(fake_time, world, rolling_s):
    headline = headlines(rolling_s)
    sleep(0.5)
    assert "W now" in headline()
    world.add_fault("lost")
    sleep(4)
    assert "no reading for" in headline()


def test_a_board_without_power_makes_the_total_a_lower_bound(fake_time, simulate):
    simulate(Card(), Card("jetson"))
    headline = headlines(None)
    sleep(0.5)
    assert "W now" in headline()
    assert headline().count("at least") == 2


def test_the_monitor_spans_a_bounded_time(world):
    watch = Watch(find_host())
    subject = Subject(address=replace(watch.address, start_s=watch.start_s - 86400))
    _, frame, span_s = painter.Painter(replace(subject, rolling_s=60.0)).paint([])
    assert (span_s, frame["figure"]["layout"]["xaxis"]["range"]) == (60, [-60, 0])
