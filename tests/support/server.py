"""A real `shardline serve` on a free loopback port."""

import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import httpx
import psutil

ROOT = Path(__file__).parents[2]
SHARDLINE = (sys.executable, "-m", "shardline.cli")


def wait_for(condition, what, timeout=120):
    """Return the condition's first true value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.05)
    return value


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Program:
    """A process whose output is kept in `log`. Leaving it as a context ends all that it started."""

    def __init__(self, *command, env=None, echo=True):
        self._echo = echo  # the log, at the end; pytest shows it with a failure
        self._output = tempfile.NamedTemporaryFile(suffix=".log")  # noqa: SIM115
        self.process = subprocess.Popen(
            list(map(str, command)),
            stdout=self._output,
            stderr=subprocess.STDOUT,
            cwd=ROOT,
            env=os.environ | (env or {}),
            start_new_session=True,
        )

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.close()

    @property
    def log(self):
        return Path(self._output.name).read_text(errors="replace")

    def wait_for_log(self, pattern, timeout=180):
        def found():
            ended = self.process.poll() is not None
            match = re.search(pattern, self.log)
            assert match or not ended, f"it ended with status {self.process.returncode}"
            return match

        return wait_for(found, repr(pattern), timeout)

    def descendants(self):
        with suppress(psutil.NoSuchProcess):
            return psutil.Process(self.process.pid).children(recursive=True)
        return []

    def close(self):
        descendants = self.descendants()
        self.process.send_signal(signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(20)
        self.process.kill()
        self.process.wait()
        for process in descendants:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        if self._echo:
            print(self.log, file=sys.stderr)
        self._output.close()


class Server(Program):
    """`with Server("-m", path, "-dev", "none") as server:` waits until it is ready.

    `server.client` is an httpx client for it. With `wait=False`, call `wait_ready` yourself.
    """

    def __init__(self, *flags, command=SHARDLINE, wait=True, **options):
        super().__init__(*command, "serve", "--port", "0", *flags, **options)
        self._wait = wait
        self.client = httpx.Client(timeout=120, trust_env=False)

    def __enter__(self):
        if self._wait:
            try:
                self.wait_ready()
            except BaseException:
                self.close()
                raise
        return self

    def wait_listening(self):
        match = self.wait_for_log(r"Listening on (http://[^\s\"]+:(\d+)[^\s\"]*)")
        self.url, self.port = match[1], int(match[2])
        self.client.base_url = self.url

    def wait_ready(self):
        self.wait_listening()
        self.wait_for_log("Ready")

    def replicas(self):
        return self.client.get("/cluster").json()["replicas"]

    def wait_all_ready(self):
        wait_for(lambda: all(each["state"] == "ready" for each in self.replicas()), "all replicas")

    def close(self):
        self.client.close()
        super().close()
