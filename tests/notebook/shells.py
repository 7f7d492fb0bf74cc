"""Real IPython shells and kernels with the extension loaded."""

import sys
import time
from contextlib import contextmanager

from IPython.core.interactiveshell import InteractiveShell
from jupyter_client.manager import start_new_kernel
from traitlets.config import Config

SETUP = "%load_ext gpuenergy_magic\nimport time, gpuenergy_magic as ge"
WIDGET = "application/vnd.jupyter.widget-view+json"
PLOTLY = "application/vnd.plotly.v1+json"


@contextmanager
def running_shell():
    main = sys.modules["__main__"]
    config = Config({"HistoryManager": {"enabled": False}})
    shell = InteractiveShell.instance(config=config, colors="nocolor")
    try:
        shell.run_cell(SETUP).raise_error()
        yield shell
    finally:
        shell.extension_manager.unload_extension("gpuenergy_magic")
        InteractiveShell.clear_instance()
        sys.modules["__main__"] = main


class Kernel:
    """A kernel as a browser meets it."""

    def __init__(self, manager, client):
        self.manager, self.client = manager, client

    def messages(self, source):
        """Those of one cell, as they arrive."""
        request = self.client.execute(source, stop_on_error=False)
        while True:
            message = self.client.get_iopub_msg(timeout=120)
            yield message
            ours = message["parent_header"].get("msg_id") == request
            if ours and message["content"].get("execution_state") == "idle":
                break
        while (reply := self.client.get_shell_msg(timeout=120))["parent_header"][
            "msg_id"
        ] != request:
            pass
        self.reply = reply["content"]

    def run(self, source):
        return list(self.messages(source))

    def value(self, expression):
        (result,) = of_type(self.run(expression), "execute_result")
        return result["data"]["text/plain"]

    def send_to_widget(self, comm_id, content):
        body = {"comm_id": comm_id, "data": {"method": "custom", "content": content}}
        self.client.shell_channel.send(self.client.session.msg("comm_msg", body))


@contextmanager
def running_kernel():
    manager, client = start_new_kernel(startup_timeout=120)
    try:
        kernel = Kernel(manager, client)
        kernel.run(SETUP)
        yield kernel
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def of_type(messages, kind):
    return [message["content"] for message in messages if message["msg_type"] == kind]


def frame_in(message):
    if message["msg_type"] == "comm_msg":
        return message["content"]["data"].get("state", {}).get("frame")
    return None


def wait_for(condition):
    deadline_s = time.monotonic() + 60
    while not (outcome := condition()):
        assert time.monotonic() < deadline_s, "it did not happen in a minute"
        time.sleep(0.05)
    return outcome
