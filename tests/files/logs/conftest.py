import pytest

import gpuenergy_magic as ge


@pytest.fixture
def read(tmp_path):
    """`read(text, **options)` is `ge.load` of a file that holds the text or bytes."""

    def load(content, **options):
        path = tmp_path / "log.txt"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return ge.load(path, **options)

    return load
