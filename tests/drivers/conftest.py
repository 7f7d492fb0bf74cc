import pytest

from tests.drivers.stub import StubHost, compile_stub


@pytest.fixture(scope="session")
def stub_host(tmp_path_factory):
    """Makes a `StubHost`."""
    library = compile_stub(tmp_path_factory.mktemp("stub"))
    return lambda: StubHost(library, tmp_path_factory.mktemp("host"))
