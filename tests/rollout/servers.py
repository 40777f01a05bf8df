"""Real vLLM servers on loopback, started as the docs say."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import requests

KEY = "a-test-key"
SMALL = "--enforce-eager --kv-cache-memory-bytes 67108864 --max-model-len 256 --max-num-seqs 16"


class VllmServer:
    """It starts at once. `wait` returns when it answers."""

    def __init__(self, model, log, *options, key=KEY, python=sys.executable):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
        self.url, self.log, self._key = f"http://127.0.0.1:{port}", Path(log), key
        self._command = [python, "-m", "shardwise.rollout.server", str(model), "--port", str(port), *SMALL.split()]
        self._command += ["--skip-tokenizer-init", "--load-format", "dummy", *options]
        self._variables = {"VLLM_NO_USAGE_STATS": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": "1"}
        self._variables |= {"VLLM_API_KEY": key or "", "SHARDWISE_FILE_TIMEOUT": "1"}
        self.start()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.kill()

    def start(self):
        with self.log.open("a") as log:
            self._process = subprocess.Popen(
                self._command, env=os.environ | self._variables, stdout=log, stderr=log, start_new_session=True
            )

    def wait(self, seconds=280):
        deadline = time.monotonic() + seconds
        while self._process.poll() is None and time.monotonic() < deadline:
            with suppress(requests.ConnectionError):
                if self.get("/health").ok:
                    return self
            time.sleep(0.2)
        raise AssertionError(f"The server did not come up:\n{self.log.read_text()[-6000:]}")

    def worker(self):
        import psutil  # It comes with vLLM.

        return next(each for each in psutil.Process(self._process.pid).children(True) if "Worker" in each.cmdline()[0])

    def signal(self, number):
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)

    def kill(self):
        self.signal(signal.SIGKILL)
        self._process.wait()

    def get(self, route):
        return requests.get(self.url + route, headers=self._headers(), timeout=60)

    def post(self, route, body=None, timeout=60):
        return requests.post(self.url + route, json=body, headers=self._headers(), timeout=timeout)

    def _headers(self):
        return {"Authorization": f"Bearer {self._key}"} if self._key else {}
