from dataclasses import replace

import pytest

from gpuenergy_magic.engine.recording import Recording
from gpuenergy_magic.engine.simulated.cards import Card
from gpuenergy_magic.notebook import painter
from gpuenergy_magic.notebook.live import subject_of
from tests.notebook.shells import wait_for


def headlines(rolling_s):
    recording = Recording()
    recording.start()
    subject = subject_of(recording, recording.key, recording.start_s)
    drawing = painter.Painter(replace(subject, rolling_s=rolling_s))
    return lambda: drawing.paint([])[0]["html"]


@pytest.mark.parametrize("rolling_s", [None, 60.0])
def test_an_old_reading_is_not_shown_as_the_present(world, monkeypatch, rolling_s):
    headline = headlines(rolling_s)
    wait_for(lambda: "W now" in headline())
    world.add_fault("lost")
    monkeypatch.setattr(painter, "_STALE_S", 0.5)
    wait_for(lambda: "no reading for" in headline())


def test_a_board_without_power_makes_the_total_a_lower_bound(simulate):
    simulate(Card(), Card("jetson"))
    headline = headlines(None)
    wait_for(lambda: "W now" in headline())
    assert headline().count("at least") == 2


def test_the_monitor_spans_a_bounded_time(world):
    recording = Recording()
    recording.start()
    subject = subject_of(recording, recording.key, recording.start_s - 86400)
    frame, span_s = painter.Painter(replace(subject, rolling_s=60.0)).paint([])
    assert (span_s, frame["figure"]["layout"]["xaxis"]["range"]) == (60, [-60, 0])
