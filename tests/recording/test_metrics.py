"""Counts from a server's Prometheus page. Every server here is our own, on loopback."""

import json
import subprocess
import sys
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from IPython.core.interactiveshell import InteractiveShell

import gpuenergy_magic as ge
from gpuenergy_magic.devices.simulated.cards import Card
from gpuenergy_magic.errors import GpuEnergyError
from gpuenergy_magic.recording import metrics_page, server

VLLM = "vllm:prompt_tokens_total", "vllm:generation_tokens_total"
SGLANG = "sglang:prompt_tokens_total", "sglang:generation_tokens_total"
LLAMA = "llamacpp:prompt_tokens_total", "llamacpp:tokens_predicted_total"


def page(inputs, outputs, names=VLLM):
    """A page on which two engines have each counted this much."""
    lines = []
    for name, value in zip(names, (inputs, outputs), strict=True):
        lines += [f"# TYPE {name} counter", f"{name}_by_source 77"]
        lines += [f'{name}{{engine="{number}",model="a}} b"}} {value}' for number in (0, 1)]
    return "\n".join(lines).encode() + b"\n"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append((self.path, self.headers["Authorization"]))
        answer = self.server.answer
        with suppress(OSError):
            if callable(answer):
                answer(self)
                return
            self.send_response(200)
            self.end_headers()
            self.wfile.write(answer)

    def log_message(self, *_):
        pass


class Site(ThreadingHTTPServer):
    def __init__(self, port=0):
        super().__init__(("127.0.0.1", port), Handler)
        self.answer, self.asked = page(500, 50), []
        self.url = f"http://127.0.0.1:{self.server_port}/metrics"
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def show(self, answer):
        """Change the answer, and wait until it has been read."""
        self.answer, seen = answer, len(self.asked)
        while len(self.asked) < seen + 2:
            time.sleep(0.005)

    def close(self):
        self.shutdown()
        self.server_close()


@pytest.fixture
def site(monkeypatch, world):
    monkeypatch.setattr(server, "_POLL_S", 0.02)
    site = Site()
    yield site
    site.close()


def codes(result):
    return [code for code in result.warning_codes if code.startswith("server_")]


@pytest.mark.parametrize("names", [VLLM, SGLANG, LLAMA])
def test_it_counts_what_the_known_counters_gain(site, names):
    site.answer = page(500, 50, names)
    with ge.measure(metrics=site.url) as m:
        site.answer = page(600, 58, names)
    assert list(m.counts.items()) == [("output tokens", 16), ("input tokens", 200)]
    assert codes(m) == ([] if names == VLLM else ["server_counts_late"])
    assert m.unit_costs["output tokens"].energy_j is None


def test_other_counters_are_named_after_the_url(site):
    site.answer = b""  # a counter with labels appears at its first use
    with ge.measure(metrics=site.url + '#images=done{engine="1"},seen,pages=absent') as m:
        site.answer = page(3, 4, ("done", "seen"))
    assert (m.counts, codes(m)) == ({"images": 3, "seen": 8}, ["server_has_no_counters"])
    assert {path for path, _ in site.asked} == {"/metrics"}


def test_nested_measurements_of_one_server_count_its_work_once(site):
    with ge.measure(metrics=site.url) as outer:
        site.answer = page(510, 51)
        with ge.measure(metrics=site.url) as inner:
            site.answer = page(530, 53)
    assert inner.counts == {"input tokens": 40, "output tokens": 4}
    assert ge.total(inner, outer).counts == {"input tokens": 60, "output tokens": 6}


def test_two_processes_that_read_one_server_at_once_have_no_total_of_work(site, tmp_path):
    def in_other_process(name, meanwhile):
        code = f"import gpuenergy_magic as ge\nwith ge.measure(metrics={site.url!r}, log={name!r}):"
        command = [sys.executable, "-c", code + " print(flush=True); input()"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(command, cwd=tmp_path, **pipes) as process:
            process.stdout.readline()
            site.answer = meanwhile
            process.communicate(b"\n")
        return tmp_path / name

    with ge.measure(metrics=site.url) as m:
        during = in_other_process("during.log", page(510, 51))
    after = in_other_process("after.log", page(530, 53))
    twice = ge.total(m, during)
    assert (twice.counts, twice.energy_per_unit_j) == ({}, None)
    assert "server_counted_twice" in twice.warning_codes
    assert ge.total(m, after).counts == {"input tokens": 60, "output tokens": 6}


def test_the_server_is_left_alone_when_measuring_is_disabled(site, monkeypatch):
    monkeypatch.setenv("GPUENERGY_DISABLE", "1")
    with ge.measure(metrics=site.url) as m:
        pass
    assert (site.asked, m.energy_j) == ([], None)


def test_counting_goes_on_after_a_restart(site):
    with ge.measure(metrics=site.url) as m:
        site.show(page(510, 51))
        site.answer = page(5, 60)
    assert m.counts == {"input tokens": 30, "output tokens": 122}
    assert codes(m) == ["server_restarted"]


def test_an_engine_that_restarts_does_not_bring_in_the_others_past(site):
    with ge.measure(metrics=site.url) as m:
        site.answer = page(510, 51).replace(b" 510\n", b" 3\n", 1).replace(b" 51\n", b" 2\n", 1)
    assert (m.counts, codes(m)) == ({"input tokens": 13, "output tokens": 3}, ["server_restarted"])


def test_tokens_that_the_program_counts_too_are_counted_once(site):
    with ge.measure(metrics=site.url) as m, ge.measure() as inner:
        site.answer = page(510, 51)
        ge.count(2, "output tokens")
        ge.count(1, "requests")
    assert m.counts == {"output tokens": 2, "input tokens": 20, "requests": 1}
    assert (ge.total(m, inner).counts, codes(m)) == (m.counts, ["server_counts_instead"])


def test_a_label_gets_the_counts_up_to_its_end(site, monkeypatch):
    monkeypatch.setattr(server, "_POLL_S", 60)
    monkeypatch.setattr(server, "_MOST_WAITING", 1)
    with ge.measure(metrics=site.url) as m:
        with ge.label("short"):
            site.answer = page(510, 51)
        ge.label("long")
        site.answer = page(520, 151)
    assert [m.by_label[name].work.count for name in ("short", "long")] == [2, 200]


def test_many_labels_seldom_wait_for_the_server(site):
    with ge.measure(metrics=site.url):
        for _ in range(2000):
            ge.label("request", sync=False)
    assert len(site.asked) < 500


def test_overlapping_measurements_of_one_server_count_its_work_once(site, monkeypatch):
    monkeypatch.setattr(server, "_POLL_S", 60)
    first, second = (ge.measure(metrics=site.url).start() for _ in range(2))
    site.answer = page(510, 51)
    first.stop()
    site.answer = page(530, 53)
    assert ge.total(first, second.stop()).counts == {"input tokens": 60, "output tokens": 6}


def test_a_server_that_starts_later_and_goes_away_is_counted_meanwhile(site):
    site.close()
    with ge.measure(metrics=site.url) as m:
        later = Site(site.server_port)
        later.show(page(500, 50))
        later.close()
    assert (m.counts["output tokens"], codes(m), m.complete) == (100, ["server_unread"], True)


def test_a_server_that_is_busy_at_the_start_is_not_counted_from_zero(site):
    site.answer = lambda handler: handler.send_error(503)
    with ge.measure(metrics=site.url) as m:
        site.show(page(500, 50))
        site.answer = page(501, 51)
    assert (m.counts["output tokens"], codes(m)) == (2, ["server_unread"])


def trickle(handler):
    handler.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n")
    while True:
        handler.wfile.write(b"#")
        time.sleep(0.02)


def redirect(handler):
    handler.send_response(302)
    handler.send_header("Location", "/elsewhere")
    handler.end_headers()


def cut_short(handler):
    handler.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Length: 9999\r\n\r\n" + page(9, 9))


FAULTS = {
    "within 0.2 s": trickle,
    "status 302": redirect,
    "not a whole": cut_short,
    "over 8 MB": lambda handler: handler.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + b"#" * 9**7 * 2),
    "Prometheus page": b"vllm:prompt_tokens_total many\n",
    "1,000 series": page(1, 1) * 300,
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_bad_answer_costs_counts_and_not_the_energy(site, monkeypatch, cause):
    if FAULTS[cause] is trickle:
        monkeypatch.setattr(metrics_page, "TIMEOUT_S", 0.2)
    site.answer = FAULTS[cause]
    with ge.measure(metrics=site.url) as m:
        ge.burn(0.05)
    assert (m.counts, m.complete, codes(m)) == ({}, True, ["server_unread"])
    assert m.energy_j > 0
    assert cause in " ".join(m.warnings)
    assert {path for path, _ in site.asked} == {"/metrics"}


def test_secrets_are_sent_to_the_server_alone(site, monkeypatch, tmp_path):
    proxy = Site()
    monkeypatch.setenv("http_proxy", proxy.url.removesuffix("/metrics"))
    monkeypatch.setenv("no_proxy", "")
    site.answer = lambda handler: handler.send_error(401)
    url = site.url.replace("//", "//me:hunter2@") + "?key=hunter3"
    with ge.measure(metrics=url, log=tmp_path / "run.log") as m:
        pass
    proxy.close()
    m.save(tmp_path / "m.json")
    assert (set(site.asked), proxy.asked) == (
        {("/metrics?key=hunter3", "Basic bWU6aHVudGVyMg==")},
        [],
    )
    for text in (repr(m), *(path.read_text() for path in tmp_path.iterdir())):
        assert "status 401" in " ".join(text.split())
        assert "hunter" not in text


@pytest.mark.parametrize(
    "url",
    [
        "file:///hunter2",
        "localhost:8000/hunter2",
        "http://me:hunter2@",
        "http://localhost:1/hunter2@localhost/metrics",
        "http://localhost/a hunter2",
        "http://localhost/metrics#hunter2=",
    ],
)
def test_a_bad_url_is_refused_and_not_shown(url):
    with pytest.raises(GpuEnergyError, match="metrics") as error:
        ge.measure(metrics=url)
    assert "hunter2" not in str(error.value)


def test_a_server_on_another_host_is_pointed_out(site, monkeypatch):
    addresses = "192.0.2.1", "192.0.2.2"  # only compared, and never connected to
    monkeypatch.setattr(metrics_page.MetricsPage, "endpoints", lambda _: addresses)
    with ge.measure(metrics=site.url) as m:
        pass
    assert codes(m) == ["server_elsewhere"]


SERVER = """
import http.server, os, sys
import gpuenergy_magic as ge

site = http.server.HTTPServer(("127.0.0.1", 0), http.server.SimpleHTTPRequestHandler)
if os.fork() == 0:  # the engine
    site.server_close()
    ge.burn(0.01, gpu=int(sys.argv[1]))
    print(site.server_port, flush=True)
    sys.stdin.read()
    os.kill(os.getppid(), 15)
else:
    site.serve_forever()
"""


def test_it_measures_the_servers_gpus_and_not_the_clients(simulate, monkeypatch, tmp_path):
    simulate(Card(), Card(), Card())
    (tmp_path / "metrics").write_bytes(page(1, 1))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "cwd": tmp_path}
    with (
        subprocess.Popen([sys.executable, "-c", SERVER, "1"], **pipes) as ours,
        subprocess.Popen([sys.executable, "-c", SERVER, "2"], **pipes) as other,
    ):
        url = f"http://127.0.0.1:{int(ours.stdout.readline())}/metrics"
        other.stdout.readline()
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
        with ge.measure(metrics=url) as m:
            ge.burn(0.05)
        assert [gpu.nvml_index for gpu in m.gpus] == [1]
    assert "used by the server" in m.coverage
    assert not {"other_process", *codes(m)} & {*m.warning_codes}


def test_a_guess_at_the_servers_gpus_is_said_to_be_one(site, simulate):
    simulate(Card(), Card())
    with ge.measure(metrics=site.url) as guessed, ge.measure(1, metrics=site.url) as chosen:
        pass
    assert (len(guessed.gpus), codes(guessed), codes(chosen)) == (2, ["server_gpus_unknown"], [])


def test_run_takes_metrics(site):
    def answer(handler):
        if handler.path == "/generate":
            site.inputs += 10
        handler.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + page(site.inputs, 7))

    site.inputs, site.answer = 100, answer
    client = f"import http.client as h; c = h.HTTPConnection('127.0.0.1', {site.server_port})\n"
    client += "c.request('GET', '/generate'); c.getresponse()"
    run = [sys.executable, "-m", "gpuenergy_magic", "run", "--json", "--metrics", site.url]
    output = subprocess.check_output([*run, "--per", "input tokens", sys.executable, "-c", client])
    assert json.loads(output)["work"] == {"count": 20, "unit": "input tokens"}


def test_the_magic_takes_metrics(site):
    shell = InteractiveShell.instance()
    try:
        shell.run_line_magic("load_ext", "gpuenergy_magic")
        shell.user_ns.update(site=site, url=site.url, answer=page(501, 52))
        shell.run_cell("%%gpuenergy -q -v m --metrics $url\nsite.answer = answer").raise_error()
        assert shell.user_ns["m"].counts == {"output tokens": 4, "input tokens": 2}
    finally:
        InteractiveShell.clear_instance()
