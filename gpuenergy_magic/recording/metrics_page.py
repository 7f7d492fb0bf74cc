"""Reading a server's counters from its Prometheus page."""

import base64
import hashlib
import http.client
import math
import re
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import closing, suppress
from typing import TypeVar
from urllib.parse import unquote, urlsplit

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from ..errors import GpuEnergyError

T = TypeVar("T")
Series = tuple[str, str, tuple[tuple[str, str], ...]]
"""One counter on a page: the unit that it counts, its name, and its labels."""

TIMEOUT_S = 2.0
_MOST_BYTES = 8_000_000
_MOST_SERIES = 1000
_KNOWN = (
    "output tokens=vllm:generation_tokens_total,input tokens=vllm:prompt_tokens_total,"
    "output tokens=sglang:generation_tokens_total,input tokens=sglang:prompt_tokens_total,"
    "output tokens=llamacpp:tokens_predicted_total,input tokens=llamacpp:prompt_tokens_total"
)
COUNTED_AT_END = ("sglang:generation_tokens_total", "llamacpp:tokens_predicted_total")
"""These move when a request ends, and not as its tokens are made."""
_CONNECTIONS: dict[str, type[http.client.HTTPConnection]] = {
    "http": http.client.HTTPConnection,
    "https": http.client.HTTPSConnection,
}
_THIS_HOST = re.compile(r"localhost|127\.[0-9.]+|0\.0\.0\.0|::1?")
_ENTRY = re.compile(r"(?:\{.*?\}|[^,])+")
_UNIT_AND_COUNTER = re.compile(r"(?:([^={]+)=)?([A-Za-z_:][\w:]*)(\{.*\})?")


class MetricsPage:
    """One URL. `http.client` follows no redirect and uses no proxy, so nothing else is asked.

    The URL may hold secrets. Only `address`, its host and port, is ever shown.
    """

    def __init__(self, url: str) -> None:
        try:
            parts = urlsplit(url := str(url))
            self._kind = _CONNECTIONS[parts.scheme]
            self._host, self.port = parts.hostname or "", parts.port or self._kind.default_port
            self._target = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
            is_plain = re.fullmatch(
                rb"[!-~]+ [!-~]+", self._host.encode("idna") + b" " + self._target.encode()
            )
            # A slash in a password would make the user's name the host.
            if not is_plain or ("@" in url and parts.username is None):
                raise ValueError
        except (KeyError, ValueError):
            raise GpuEnergyError(
                "metrics is an http or https URL, as in http://localhost:8000/metrics."
            ) from None
        self.address = f"{self._host}:{self.port}"
        self.counters = list(map(_counter, _ENTRY.findall(unquote(parts.fragment) or _KNOWN)))
        """Each unit, with the name and the labels that its counters have."""
        self.identity = self.address, self._target, parts.fragment
        host = socket.gethostname() if _THIS_HOST.fullmatch(self._host) else self._host
        page = repr((host, self.port, parts.path, self.counters))  # a query may hold a secret
        self.id = f"server:{hashlib.sha256(page.encode()).hexdigest()[:16]}"
        """The same in each process that reads these counters."""
        self._headers = {"Accept": "text/plain"}
        if parts.username is not None:
            login = unquote(f"{parts.username}:{parts.password or ''}").encode()
            self._headers["Authorization"] = f"Basic {base64.b64encode(login).decode()}"

    def endpoints(self) -> tuple[str, str]:
        """Return our IP address and the server's, or raise `OSError`."""

        def connect() -> tuple[str, str]:
            with socket.create_connection((self._host, self.port), TIMEOUT_S) as connection:
                return connection.getsockname()[0], connection.getpeername()[0]

        return _in_time(connect)

    def read(self) -> dict[Series, float]:
        """Return the value of each counter, or raise `OSError` with a cause that can be shown."""
        sockets: list[socket.socket] = []
        try:
            return _in_time(lambda: self._parse(self._fetch(sockets)))
        except (http.client.HTTPException, ValueError, IndexError):
            raise OSError("its answer is not a whole Prometheus page") from None
        finally:
            for one in sockets:
                with suppress(OSError):  # this frees the thread from a server that trickles
                    one.shutdown(socket.SHUT_RDWR)

    def _fetch(self, sockets: list[socket.socket]) -> bytes:
        with closing(self._kind(self._host, self.port, timeout=TIMEOUT_S)) as connection:
            connection.request("GET", self._target, headers=self._headers)
            sockets.append(connection.sock)
            with connection.getresponse() as response:
                if response.status != 200:
                    raise OSError(f"it answered with HTTP status {response.status}")
                page = response.read(_MOST_BYTES + 1)
                if len(page) > _MOST_BYTES:
                    raise OSError(f"its page is over {_MOST_BYTES // 10**6} MB")
                if response.length:
                    raise http.client.IncompleteRead(page)
                return page

    def _parse(self, page: bytes) -> dict[Series, float]:
        # The parser is slow, and most of a page is histograms. It gets only the lines that we need.
        names = "|".join(counter.name for _, counter in self.counters)
        lines = re.findall(rf"\n((?:{names})[ \t{{].*)".encode(), b"\n" + page)
        if len(lines) > _MOST_SERIES:
            raise OSError(f"its page has over {_MOST_SERIES:,} series of these counters")
        return {
            (unit, sample.name, tuple(sorted(sample.labels.items()))): float(sample.value)
            for sample in _samples(b"\n".join(lines).decode())
            for unit, counter in self.counters
            if sample.name == counter.name
            and counter.labels.items() <= sample.labels.items()
            and 0 <= sample.value < math.inf
        }


def _samples(text: str) -> list[Sample]:
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


def _counter(entry: str) -> tuple[str, Sample]:
    """Return the unit and the counter in text such as `images=requests_total{code="200"}`."""
    if found := _UNIT_AND_COUNTER.fullmatch(entry.strip()):
        unit, name, labels = found.groups("")
        with suppress(ValueError, IndexError):
            return unit or name, _samples(f"{name}{labels} 0")[0]
    raise GpuEnergyError(
        "After the # of a metrics URL come units and their counters, as in "
        '#images=images_total,requests=requests_total{code="200"}.'
    )


def _in_time(ask: Callable[[], T]) -> T:
    """Return `ask()`, or raise `TimeoutError`. A socket's own limit is only for each packet."""
    answer: Future[T] = Future()

    def run() -> None:
        try:
            answer.set_result(ask())
        except Exception as error:
            answer.set_exception(error)

    with suppress(RuntimeError):  # an exit handler may start no thread
        threading.Thread(target=run, name="gpuenergy-metrics", daemon=True).start()
    if not wait([answer], TIMEOUT_S).done:
        raise TimeoutError(f"it did not answer within {TIMEOUT_S:g} s")
    return answer.result()
