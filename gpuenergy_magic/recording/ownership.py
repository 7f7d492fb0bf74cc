"""Which recordings are open, and which of them get a label or a count.

A label or a count from a thread or task goes to:
- the recordings that it opened, and those around them;
- if it opened none, every open recording except the siblings of those that it inherited;
- always, any recording whose own thread or task has ended.
Two recordings are siblings if they overlap and neither is around the other.
A shared recording that a generator opened goes with that generator, wherever its steps run.

Everything here is changed and copied in single steps, so that it needs no lock.
"""

import functools
import inspect
import itertools
import sys
import threading
import weakref
from contextvars import ContextVar
from types import FrameType
from typing import TYPE_CHECKING, Protocol

from ..system.platforms import at_fork
from .marks import Marks
from .recording_warnings import RecordingWarning

if TYPE_CHECKING:
    from asyncio import Task


_numbers = itertools.count()


class Owned(Protocol):
    """What a label or a count needs of a recording."""

    id: str
    marks: Marks
    end_s: float | None

    @property
    def waits_for_gpu(self) -> bool: ...

    def stop(self) -> None: ...


class Opening:
    """Who opened a recording, and which others were around it. It keeps no recording alive."""

    def __init__(self, recording: Owned, shared: bool) -> None:
        self.recording, self.shared, self.number = weakref.ref(recording), shared, next(_numbers)
        self.thread, task = threading.current_thread(), _current_task()
        self.thread_id = threading.get_native_id()
        self.task = None if task is None else weakref.ref(task)
        self.around: set[int] = set()
        """The numbers of the recordings around it."""
        self.generator: int | None = None
        """The id of the frame of the generator that it goes with, if any."""

    def is_open(self) -> bool:
        return (recording := self.recording()) is not None and recording.end_s is None

    def is_mine(self) -> bool:
        """Whether the calling thread and task opened it."""
        task = self.task and self.task()
        return self.thread is threading.current_thread() and task is _current_task()

    def was_left_running(self) -> bool:
        """Whether the thread or task that opened it has ended, as an earlier notebook cell has."""
        if self.task is None:
            return not self.thread.is_alive()
        return (task := self.task()) is None or task.done()

    def is_sibling_of(self, other: "Opening") -> bool:
        nested = self.number in other.around or other.number in self.around
        return self is not other and not nested

    def siblings(self) -> list[Owned]:
        """Return the open plain recordings that are siblings of this one."""
        return [recording for recording, one in _open.copy().items() if self.is_sibling_of(one)]

    def threads_around(self) -> set[int]:
        """Return the ids of the threads that opened the plain recordings around this one."""
        return {one.thread_id for one in _open.copy().values() if one.number in self.around}


_open: dict[Owned, Opening] = {}
"""The plain recordings, oldest first. A shared one is known only in the context that opened it."""
_in_context: ContextVar[tuple[Opening, ...]] = ContextVar("gpuenergy_windows", default=())
"""What this thread or task opened or inherited, oldest first. Some may have ended."""
_starters: "weakref.WeakKeyDictionary[threading.Thread, threading.Thread]"
_starters = weakref.WeakKeyDictionary()
_in_generator: dict[int, tuple[Opening, ...]] = {}
"""The shared recordings that each generator has open, by the id of its frame."""
_GENERATOR_FLAGS = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR


def opened(recording: Owned, *, shared: bool = False) -> Opening:
    """Make this thread or task the owner of a recording that has just started."""
    new, inherited = Opening(recording, shared), _open_in_context()
    for outer in (*inherited, *_around(new, inherited)):
        new.around |= {outer.number, *outer.around}
    # Without those that have ended, so that the set cannot grow from one recording to the next.
    new.around &= {one.number for one in (*_open.copy().values(), *inherited)}
    _in_context.set((*inherited, new))
    if not shared:
        _open[recording] = new
        if new.thread is not threading.main_thread():
            _note_who_starts_threads()
    return new


def closed(recording: Owned) -> None:
    """Forget a plain recording. A shared one is closed as soon as it has an `end_s`."""
    opening = _open.pop(recording, None)
    _in_context.set(tuple(_open_in_context()))
    for sibling in opening.siblings() if opening else ():
        if recording.marks.has_work_of(sibling.id) or sibling.marks.has_work_of(recording.id):
            for one in (recording, sibling):
                one.marks.notices[RecordingWarning.WORK_HAS_NO_OWNER()] = None


def attach_to_generator(opening: Opening, frame: FrameType) -> None:
    """Have a shared recording go with the generator in which its `with` block is, if it is in one.

    A server may run each step of a streamed reply in a new task or thread, or several replies in
    turns in one. The context then says nothing of whose step is running.
    """
    if frame.f_code.co_flags & _GENERATOR_FLAGS:
        opening.generator = key = id(frame)
        _in_generator[key] = (*_in_generator.get(key, ()), opening)


def detach_from_generator(opening: Opening) -> None:
    """Undo `attach_to_generator`, once the recording has ended."""
    if (key := opening.generator) is not None:
        _in_generator[key] = tuple(one for one in _in_generator.get(key, ()) if one.is_open())
        if not _in_generator[key]:
            del _in_generator[key]


def open_recordings() -> tuple[Owned, ...]:
    """Return all the open plain recordings of this process, oldest first."""
    return tuple(_open)


def receivers() -> tuple[Owned, ...]:
    """Return the recordings that get a label or a count made here, oldest first."""
    plain = tuple(_open.copy().values()) if _open else ()
    here = _in_this_step() if _in_generator else _in_context.get()
    openings, found = here or plain, []
    if plain and openings[: len(plain)] != plain:
        openings = _receivers_among(plain, [one for one in here if one.is_open()])
    for one in openings:  # a loop is quicker than a comprehension, and every count comes here
        if (recording := one.recording()) and recording.end_s is None:
            found.append(recording)
    return tuple(found)


def _in_this_step() -> tuple[Opening, ...]:
    """Return the context, with the running generators' recordings in place of the paused ones'."""
    running: tuple[Opening, ...] = ()
    frame = inspect.currentframe()
    while frame is not None:
        running, frame = _in_generator.get(id(frame), ()) + running, frame.f_back
    if not running:
        return _in_context.get()
    return (*(one for one in _in_context.get() if one.generator is None), *running)


def _receivers_among(plain: tuple[Opening, ...], here: list[Opening]) -> tuple[Opening, ...]:
    is_owner = any(one.is_mine() for one in here)
    chosen = set(here)
    for one in plain:
        if is_owner:
            gets_it = any(one is own or one.number in own.around for own in here)
        else:
            gets_it = not any(one.is_sibling_of(own) and not own.was_left_running() for own in here)
        if gets_it or one.was_left_running():
            chosen.add(one)
    return tuple(sorted(chosen, key=lambda one: one.number))


def forget_context() -> None:
    """Let this thread or task start afresh, with no recordings of its own."""
    _in_context.set(())


def _open_in_context() -> list[Opening]:
    return [one for one in _in_context.get() if one.is_open()]


def _around(new: Opening, inherited: list[Opening]) -> list[Opening]:
    """Return the plain recordings around a new one that its context does not show."""
    threads_above = {threading.main_thread()}
    thread = new.thread
    while (starter := _starters.get(thread)) is not None:
        threads_above.add(thread := starter)
    around, above = [], []
    for one in _open.copy().values():
        # A server opens its plain measurement in a task that its requests do not descend from.
        if one.was_left_running() or (new.shared and one.task is not None):
            around.append(one)
        elif one.thread is new.thread:
            if new.shared or (new.task is not None and one.task in (None, new.task)):
                around.append(one)
        elif one.thread in threads_above:
            above.append(one)
    # Of several tasks side by side, it is not known which one handed work to this thread.
    candidates = [*inherited, *(one for one in above if one.task is not None)]
    return around + [
        one
        for one in above
        if one.task is None or not any(one.is_sibling_of(other) for other in candidates)
    ]


def _current_task() -> "Task[object] | None":
    asyncio = sys.modules.get("asyncio")
    try:
        return asyncio.current_task() if asyncio else None
    except (RuntimeError, AttributeError):  # no loop runs here, or asyncio is still being imported
        return None


@functools.cache
def _note_who_starts_threads() -> None:
    """Wrap `Thread.start`, since Python keeps no record of which thread started which.

    The main thread is above all others, so only a recording on another thread needs this.
    """
    start = threading.Thread.start

    @functools.wraps(start)
    def noting_start(thread: threading.Thread) -> None:
        if thread.ident is None:
            _starters[thread] = threading.current_thread()
        start(thread)

    threading.Thread.start = noting_start  # type: ignore[method-assign, assignment]


at_fork(after_in_child=_open.clear)
at_fork(after_in_child=_in_generator.clear)
at_fork(after_in_child=forget_context)
