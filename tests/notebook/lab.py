"""A real JupyterLab and Notebook 7 on loopback, and a Chromium page on them."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit

import nbformat

CHROMIUM_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


class Lab:
    def __init__(self, page, directory, url, token):
        self.page, self.directory, self._url, self._token = page, directory, url, token
        self.outside, self.errors = [], []
        self.front_end = "lab"
        page.set_default_timeout(90_000)
        page.on("pageerror", lambda error: self.errors.append(error.stack))
        page.on("dialog", lambda dialog: dialog.accept())
        page.route(lambda url: not self._is_local(url), self._refuse)

    def _is_local(self, url):
        return urlsplit(url).scheme in ("blob", "data", "file") or url.startswith(self._url)

    def _refuse(self, route):
        self.outside.append(route.request.url)
        route.abort()

    def create(self, name, *sources):
        notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(s) for s in sources])
        notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
        nbformat.write(notebook, self.directory / name)
        self.open(name)

    def open(self, name, kernel=True, wait=True):
        place = "lab?reset&" if self.front_end == "lab" else f"notebooks/{name}?"
        self.page.goto(f"{self._url}{place}token={self._token}")
        self.page.wait_for_function("window.jupyterapp !== undefined")
        self.page.evaluate("jupyterapp.restored.then(() => null)")
        if self.front_end == "lab":
            preference = {} if kernel else {"shouldStart": False, "canStart": False}
            self.command("docmanager:open", path=name, kernelPreference=preference)
        self.page.wait_for_selector(".jp-Notebook .jp-Cell")
        if kernel and wait:
            self.wait_until_idle()

    def wait_until_idle(self):
        kernel = "jupyterapp.shell.currentWidget.sessionContext.session?.kernel"
        self.page.wait_for_function(f"{kernel}?.status === 'idle'")

    def command(self, name, /, wait=True, **arguments):
        call = f"jupyterapp.commands.execute({json.dumps(name)}, {json.dumps(arguments)})"
        self.page.evaluate(f"{call}.then(() => null)" if wait else f"void {call}")

    def run(self, cell, wait=True):
        self.page.evaluate(f"jupyterapp.shell.currentWidget.content.activeCellIndex = {cell}")
        self.command("notebook:run-cell", wait=wait)

    def cell(self, number):
        return self.page.locator(".jp-Notebook .jp-Cell").nth(number)


@contextmanager
def browser_page(**options):
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    assert chromium, "Chromium is not on PATH"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=CHROMIUM_FLAGS)
        yield browser.new_page(viewport={"width": 1280, "height": 1100}, **options)
        browser.close()


@contextmanager
def serve(directory, disabled=(), **page_options):
    """`disabled` names front-end extensions to leave out."""
    token, home = secrets.token_hex(16), directory / ".jupyter"
    places = ("RUNTIME", "CONFIG", "DATA")
    environment = os.environ | {f"JUPYTER_{name}_DIR": str(home / name) for name in places}
    settings = home / "CONFIG/lab/user-settings/@jupyterlab/apputils-extension"
    settings.mkdir(parents=True)
    (settings / "notification.jupyterlab-settings").write_text('{"fetchNews": "false"}')
    (home / "CONFIG/labconfig").mkdir()
    page_config = {"disabledExtensions": dict.fromkeys(disabled, True)}
    (home / "CONFIG/labconfig/page_config.json").write_text(json.dumps(page_config))
    command = [
        *(sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root", "--ip=127.0.0.1"),
        *("--port=0", f"--IdentityProvider.token={token}", "--expose-app-in-browser"),
        *("--LabApp.news_url=None", "--LabApp.extension_manager=readonly"),
        "--JupyterNotebookApp.expose_app_in_browser=True",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    ]
    with (
        open(directory / "server.log", "w") as log,
        subprocess.Popen(command, cwd=directory, env=environment, stdout=log, stderr=log) as server,
    ):
        try:
            url = _wait_for_url(home / "RUNTIME" / f"jpserver-{server.pid}.json", server)
            with browser_page(**page_options) as page:
                yield Lab(page, directory, url, token)
        finally:
            server.terminate()
            with suppress(subprocess.TimeoutExpired):
                server.wait(20)
            server.kill()  # it sometimes hangs after ending its kernels


def _wait_for_url(info, server):
    while not (info.exists() and info.stat().st_size):
        assert server.poll() is None, "JupyterLab did not start: see server.log"
        time.sleep(0.1)
    return json.loads(info.read_text())["url"]
