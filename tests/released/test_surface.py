from pathlib import Path

from tests.released.surface import surface


def test_everything_released_is_still_there(world, tmp_path):
    released = Path(__file__).with_name("surface.txt").read_text().splitlines()
    assert len(released) > 1000
    assert sorted(set(released) - surface(tmp_path)) == []
