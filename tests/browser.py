"""Headless Chromium, driven through the DevTools protocol on a pair of pipes."""

import base64
import itertools
import json
import shutil
import subprocess
from contextlib import contextmanager

import pytest

# Its sandbox does not start for root, as which containers run. The pages are our own.
OPTIONS = ["--headless", "--no-sandbox", "--disable-background-networking", "--no-first-run"]
OPTIONS += ["--disable-component-update", "--window-size=1280,1200", "--remote-debugging-pipe"]


class Page:
    def __init__(self, process, address):
        self.process, self.numbers, self.unread = process, itertools.count(), b""
        self.events, self.session = [], {}
        target = self.call("Target.createTarget", url="about:blank")
        self.session = self.call("Target.attachToTarget", **target, flatten=True)
        for domain in ("Runtime", "Log", "Page"):
            self.call(f"{domain}.enable")
        self.call("Page.navigate", url=address)
        while self.evaluate("document.URL + document.readyState") != address + "complete":
            pass

    def call(self, method, **params):
        request = {"id": next(self.numbers), "method": method, "params": params, **self.session}
        self.process.stdin.write(json.dumps(request).encode() + b"\0")
        while (message := self._receive()).get("id") != request["id"]:
            self.events.append(message)
        assert "error" not in message, message
        return message["result"]

    def _receive(self):
        while b"\0" not in self.unread:
            chunk = self.process.stdout.read(1 << 16)
            assert chunk, "the browser has ended"
            self.unread += chunk
        message, _, self.unread = self.unread.partition(b"\0")
        return json.loads(message)

    def evaluate(self, expression):
        answer = self.call("Runtime.evaluate", expression=expression, returnByValue=True)
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def mouse(self, action, x, y, **details):
        self.call("Input.dispatchMouseEvent", type=f"mouse{action}", x=x, y=y, **details)

    def drag(self, start, end, clicks=1):
        self.mouse("Moved", *start)
        self.mouse("Pressed", *start, button="left", clickCount=clicks)
        self.mouse("Moved", *end, button="left")
        self.mouse("Released", *end, button="left", clickCount=clicks)

    def screenshot(self):
        return base64.b64decode(self.call("Page.captureScreenshot")["data"])


@contextmanager
def opened(path):
    """A local file, which must raise no exception and log nothing while it is open."""
    browser = shutil.which("chromium") or shutil.which("google-chrome")
    if browser is None:
        pytest.skip("Chromium is not installed")
    command = [browser, *OPTIONS, f"--user-data-dir={path.parent / 'profile'}"]
    # It reads requests from descriptor 3, and answers on 4.
    shell = ["sh", "-c", 'exec timeout 120 "$@" 3<&0 4>&1 >/dev/null 2>&1', "sh"]
    pipe = subprocess.PIPE
    with subprocess.Popen([*shell, *command], stdin=pipe, stdout=pipe, bufsize=0) as process:
        try:
            page = Page(process, path.as_uri())
            yield page
            complaints = ("Runtime.exceptionThrown", "Runtime.consoleAPICalled", "Log.entryAdded")
            assert [event for event in page.events if event.get("method") in complaints] == []
        finally:
            process.terminate()
