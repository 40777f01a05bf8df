"""Real S3 servers on loopback: moto's, which pip installs, and SeaweedFS, if its `weed` is on the PATH."""

import json
import logging
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

KEY, SECRET = "dummy-key-7731", "dummy-secret-9046"


def variables(port):
    """With keys given and the metadata look-up off, no library has a reason to leave this machine."""
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ENDPOINT_URL_S3": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_REGION": "us-east-1",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": "/dev/null",
        "AWS_SHARED_CREDENTIALS_FILE": "/dev/null",
    }


def client(port, **config):
    import botocore.config
    import botocore.session

    return botocore.session.get_session().create_client(
        "s3",
        "us-east-1",
        endpoint_url=f"http://127.0.0.1:{port}",
        aws_access_key_id=KEY,
        aws_secret_access_key=SECRET,
        config=botocore.config.Config(**config),
    )


@contextmanager
def _running(command, **options):
    with subprocess.Popen(["setpriv", "--pdeathsig", "KILL", *command], **options) as server:
        try:
            yield server
        finally:
            server.kill()


@contextmanager
def moto():
    """Yields the port."""
    with _running([sys.executable, __file__], stdout=subprocess.PIPE) as server:
        yield int(server.stdout.readline())


@contextmanager
def seaweedfs(parent=None):
    """Yields the port. The objects lie in a temporary folder under `parent`."""
    names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    with ExitStack() as taken:
        ports = {name: taken.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for name in names}
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        user = {"name": "test", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
        Path(folder, "s3.json").write_text(json.dumps({"identities": [user]}))
        command = ["weed", "server", "-s3", f"-dir={folder}", f"-s3.config={folder}/s3.json", "-s3.port.iceberg=0"]
        command += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-volume.max=10000"]
        command += [f"-filer.localSocket={folder}/filer", f"-s3.localSocket={folder}/s3"]
        command += [f"-{name}={port}" for name, port in ports.items()]
        with _running(command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL):
            _await_writes(ports["s3.port"])
            yield ports["s3.port"]


def _await_writes(port):
    s3, deadline = client(port, retries={"total_max_attempts": 1}), time.monotonic() + 90
    while time.monotonic() < deadline:
        with suppress(Exception):
            s3.create_bucket(Bucket="first")
        with suppress(Exception):
            return s3.put_object(Bucket="first", Key="ready", Body=b"ready")
        time.sleep(0.2)
    raise TimeoutError("SeaweedFS did not start")


def _serve_moto():
    from moto.server import create_backend_app
    from werkzeug.serving import make_server

    app, one_at_a_time = create_backend_app("s3"), threading.Lock()

    def atomically(environ, start_response):
        """moto checks a condition and then writes, with no lock between."""
        with one_at_a_time:
            return list(app(environ, start_response))

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, atomically, threaded=True)
    print(server.server_port, flush=True)
    server.serve_forever()


if __name__ == "__main__":
    _serve_moto()
