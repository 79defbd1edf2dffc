"""Headless Chromium, driven over its DevTools pipe. It opens local files, and can resolve no host."""

import itertools
import json
import shutil
import socket
import subprocess

CHROMIUM = shutil.which("chromium")
FLAGS = """--headless --no-sandbox --disable-gpu --disable-dev-shm-usage --no-first-run --disable-extensions
    --disable-background-networking --disable-component-update --disable-sync --no-proxy-server --hide-scrollbars
    --disable-features=IsolateSandboxedIframes --remote-debugging-pipe"""
TWO_FRAMES = "new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))"


class Browser:
    def __init__(self, folder):
        self._folder, self._numbers, self._session, self.events = folder, itertools.count(1), {}, []
        self._pipe, theirs = socket.socketpair()
        self._pipe.settimeout(60)
        self._received = b""
        command = [CHROMIUM, *FLAGS.split(), "--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={folder}/user"]
        with theirs:  # It reads descriptor 3 and writes 4.
            shell = ["sh", "-c", 'exec "$@" 3<&0 4<&0 </dev/null >/dev/null 2>&1', "sh"]
            self._process = subprocess.Popen([*shell, *command], stdin=theirs)
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", **target, flatten=True)
        for domain in "Page", "Runtime", "Log", "Network":
            self.call(f"{domain}.enable")
        self.call("Emulation.setDeviceMetricsOverride", width=1240, height=1400, deviceScaleFactor=1, mobile=False)

    def _receive(self):
        while b"\0" not in self._received:
            chunk = self._pipe.recv(1 << 20)
            assert chunk, "Chromium has ended"
            self._received += chunk
        message, _, self._received = self._received.partition(b"\0")
        if "method" in (message := json.loads(message)):
            self.events.append(message)
        return message

    def call(self, method, **params):
        number = next(self._numbers)
        self._pipe.sendall(
            json.dumps({"id": number, "method": method, "params": params, **self._session}).encode() + b"\0"
        )
        while (reply := self._receive()).get("id") != number:
            pass
        assert "error" not in reply, reply
        return reply["result"]

    def seen(self, method):
        return [event["params"] for event in self.events if event["method"] == method]

    def open(self, html, scripts=True, scheme="light"):
        path = self._folder / f"{next(self._numbers)}.html"
        path.write_text(html, "utf-8")
        self.call("Emulation.setScriptExecutionDisabled", value=not scripts)
        self.call("Emulation.setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": scheme}])
        self.events.clear()
        self.call("Page.navigate", url=path.as_uri())
        while not self.seen("Page.loadEventFired"):
            self._receive()

    def value(self, expression, **where):
        found = self.call("Runtime.evaluate", expression=expression, returnByValue=True, awaitPromise=True, **where)
        assert "exceptionDetails" not in found, found
        return found["result"].get("value")

    def mouse(self, action, x, y, **params):
        self.call("Input.dispatchMouseEvent", type=f"mouse{action}", x=x, y=y, **params)
        self.value(TWO_FRAMES)

    def faults(self):
        """Errors, whatever the page's policy blocked, messages, and requests for anything but the page."""
        kinds = "Runtime.exceptionThrown", "Log.entryAdded", "Runtime.consoleAPICalled"
        return [event for kind in kinds for event in self.seen(kind)] + self.seen("Network.requestWillBeSent")[1:]

    def close(self):
        self._pipe.close()  # which ends it
        try:
            self._process.wait(10)
        finally:
            self._process.kill()
