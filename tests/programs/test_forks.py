"""A fork may come at any moment, whatever another thread is doing."""

import pytest

from tests.programs.scripts import output_of

# Newer Pythons warn of any fork beside a thread, which is the very thing under test.
PRELUDE = """
        import threading, warnings
        warnings.simplefilter("ignore", DeprecationWarning)

        def in_a_fork(read):
            reader, writer = os.pipe()
            if not os.fork():
                signal.alarm(30)
                os.write(writer, repr(read()).encode())
                os._exit(0)
            os.close(writer)
            return os.read(reader, 1000).decode()
"""


@pytest.mark.parametrize("moment", ["<module>", "wait_until_settled", "summarise_and_learn"])
def test_a_fork_reads_the_result_that_another_thread_was_reading(world, moment):
    code = f"""
        with ge.measure() as m:
            ge.burn(0.05)
        reached, forked = threading.Event(), threading.Event()

        def linger(frame, event, _):
            name, in_numpy = frame.f_code.co_name, "numpy" in frame.f_code.co_filename
            if name == {moment!r} and (in_numpy or name != "<module>"):
                if not reached.is_set():
                    reached.set()
                    forked.wait(0.1)  # or less, if the fork does not wait for us

        threading.setprofile(linger)
        threading.Thread(target=lambda: m.energy_j).start()
        reached.wait()
        threading.setprofile(None)
        os.register_at_fork(after_in_parent=forked.set)
        figures = lambda: (m.energy_j, m.uncertainty_j, m.warnings)
        print(in_a_fork(figures) == repr(figures()), m.complete)
    """
    assert output_of(PRELUDE + code) == "True True\n"


def test_a_session_reports_in_a_fork_and_at_exit(world):
    code = """
        import atexit

        session = ge.Session()
        cells = lambda: [(cell.name, cell.complete) for cell in session.report().cells]

        @atexit.register
        def last_step():
            with session.measure("last"):
                pass
            print(cells())

        with session.measure("first"):
            pass
        print(in_a_fork(cells))
    """
    assert output_of(PRELUDE + code) == "[('first', True)]\n[('first', True), ('last', True)]\n"
