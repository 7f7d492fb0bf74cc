"""A recording that is one of many overlapping requests, and gets its share of their energy."""

from functools import partial
from types import FrameType
from typing import TYPE_CHECKING, Any

from ..system.clock import now_s
from ..system.platforms import at_fork
from ..system.threads import ProcessLock, run_uninterruptible
from . import ownership
from .count_steps import CountSteps
from .follower_messages import SoFar
from .marks import Marks
from .recording import Recording, import_numpy_modules

if TYPE_CHECKING:
    from ..results.result import Result
    from .share_pool import Share, SharePool

_pool: "SharePool | None" = None
_opening = ProcessLock()


class SharedRecording(Recording):
    """It costs almost nothing, since the process's one `SharePool` does the sampling."""

    _pool: "SharePool"
    _share: "Share | None" = None
    _opened: ownership.Opening | None = None
    _headline: dict[str, Any] | None = None

    @property
    def failure(self) -> str | None:
        return _open_pool().gpus.failure

    @property
    def simulated(self) -> bool:
        return self._share is not None and self._pool.gpus.simulated

    @property
    def may_block(self) -> bool:
        return self.start_s is None and (_pool is None or _pool.closed)

    def _open(self) -> None:
        self.marks = Marks(steps := CountSteps(), per=self._per)
        while self._share is None:  # a pool may close just as it is joined
            self._pool = _open_pool()
            self._share = self._pool.join(self._choice, self.marks, steps)
        self.start_s = self._share.start_s
        self._opened = ownership.opened(self, shared=True)

    def entered_in(self, frame: FrameType) -> None:
        if self._opened is not None:
            ownership.attach_to_generator(self._opened, frame)

    def _close(self, end_s: float | None) -> None:
        if self._share is not None and self.end_s is None:
            self.end_s = self._share.end_s = now_s()
        if self._opened is not None:
            ownership.detach_from_generator(self._opened)

    def __del__(self) -> None:
        """A request that was dropped while open must take no energy from later ones."""
        self._close(None)

    def so_far(self) -> SoFar | None:
        return self._pool.so_far(self._share) if self._share else None

    async def credited(self) -> None:
        """Wait until it has all its energy. This takes no thread, as a server has many waiting."""
        import asyncio

        if self._share is None or self.end_s is None:
            self.result()  # this raises, and says what is wrong
        else:
            for wait_s in self._pool.waits_s(self._share):
                await asyncio.sleep(wait_s)
            if self._pool.is_pending(self._share):
                await asyncio.to_thread(self.headline)

    def headline(self) -> dict[str, Any]:
        """Return the result's main attributes, which are cheaper. Empty until it has ended."""
        if self._headline is None and self._share is not None and self.end_s is not None:
            self._pool.wait_for(self._share)
            self._headline = self._share.finish() | {"simulated": self.simulated}
        return self._headline or {}

    def result(self) -> "Result":
        if self._result is None and self._share is not None and self.headline():
            compute = partial(self._pool.result, self._share, self.id, self.label)
            self._result = run_uninterruptible(compute)
        return self._result or super().result()


def _open_pool() -> "SharePool":
    global _pool
    with _opening():
        if _pool is None or _pool.closed:
            import_numpy_modules()
            from .share_pool import SharePool

            _pool = SharePool()
        return _pool


def forget_pool() -> None:
    """Let go of the pool and this context's requests, so that the next request starts afresh."""
    global _pool
    if _pool is not None:
        _pool.close()
    _pool = None
    ownership.forget_context()


at_fork(after_in_child=forget_pool)
