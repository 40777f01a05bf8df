"""The fixture `bucket`: a new bucket on a real S3 server, behind a proxy that records requests and injects faults.

The server is moto's. With `--seaweedfs` it is SeaweedFS.
"""

import http.client
import os
import secrets
import socket
import threading
import time
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock
from urllib.parse import unquote

import pytest

from tests.support import s3_servers

DROP, LOSE_REPLY, CUT_REPLY = "drop the request", "lose the reply", "cut the reply short"


@dataclass
class Request:
    method: str
    target: str
    headers: dict
    body: bytes
    reply_bytes: int = 0

    @property
    def key(self):
        return unquote(self.target.partition("?")[0]).lstrip("/").partition("/")[2]

    @property
    def is_conditional_put(self):
        return self.method == "PUT" and bool({"if-match", "if-none-match"} & self.headers.keys())

    def __repr__(self):
        return f"{self.method} {unquote(self.target)}"


class Proxy(ThreadingHTTPServer):
    """`rule(request)` may edit a request or block. It returns None, a fault, or a status or body to answer with."""

    request_queue_size = 128

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream, self.requests, self.rule = upstream, [], lambda request: None
        self.variables, self.under_way = s3_servers.variables(self.server_port), set()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def drain(self):
        """Wait for the requests of killed clients, which the server may still be carrying out."""
        while self.under_way:
            time.sleep(0.01)

    def handle_error(self, request, client_address):
        """Clients get killed."""

    def close(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        self.server.under_way.add(self)
        try:
            self.answer()
        finally:
            self.server.under_way.discard(self)

    def answer(self):
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = Request(self.command, self.path, headers, self.rfile.read(int(headers.get("content-length", 0))))
        if len(request.body) != int(headers.get("content-length", 0)):
            return self.hang_up()
        self.server.requests.append(request)
        fault = self.server.rule(request)
        if fault == DROP:
            return self.hang_up()
        if isinstance(fault, bytes):
            status, reply_headers, body = 200, [], fault
        else:
            status, reply_headers, body = _refusal(fault) if isinstance(fault, int) else self.forward(request)
        request.body, request.reply_bytes = b"", len(body)
        if fault == LOSE_REPLY or (fault == CUT_REPLY and not body):
            return self.hang_up()
        self.send_response_only(status)
        for name, value in reply_headers:
            if name.lower() not in ("connection", "transfer-encoding", "content-length" * (self.command != "HEAD")):
                self.send_header(name, value)
        if self.command != "HEAD":
            self.send_header("content-length", len(body))
        self.end_headers()
        if fault == CUT_REPLY:
            self.wfile.write(body[: len(body) // 2])
            return self.hang_up()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def forward(self, request):
        with closing(http.client.HTTPConnection("127.0.0.1", self.server.upstream)) as connection:
            connection.request(request.method, request.target, request.body, request.headers)
            reply = connection.getresponse()
            return reply.status, reply.getheaders(), reply.read()

    def hang_up(self):
        self.close_connection = True
        self.connection.shutdown(socket.SHUT_RDWR)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def log_message(self, *arguments):
        pass


def _refusal(status):
    """As S3's, it quotes the key."""
    code = {403: "AccessDenied", 409: "ConditionalRequestConflict", 501: "NotImplemented", 503: "SlowDown"}.get(status)
    return (
        status,
        [],
        f"<Error><Code>{code or 'Other'}</Code><AWSAccessKeyId>{s3_servers.KEY}</AWSAccessKeyId></Error>".encode(),
    )


class Bucket:
    """This process reaches it through `proxy`. Other processes need `variables`. Its own methods go straight to it."""

    def __init__(self, port, s3):
        self.name, self.s3, self._port = f"test-{secrets.token_hex(6)}", s3, port
        s3.create_bucket(Bucket=self.name)
        self.proxies = []
        self.proxy = self.another_proxy()
        self.variables = self.proxy.variables

    def another_proxy(self):
        self.proxies.append(Proxy(self._port))
        return self.proxies[-1]

    def url(self, key=""):
        return f"s3://{self.name}/{key}"

    def objects(self, prefix=""):
        pages = self.s3.get_paginator("list_objects_v2").paginate(Bucket=self.name, Prefix=prefix)
        return [each["Key"] for page in pages for each in page.get("Contents", ())]

    def unfinished_uploads(self):
        return [each["Key"] for each in self.s3.list_multipart_uploads(Bucket=self.name).get("Uploads", ())]

    def get(self, key):
        return self.s3.get_object(Bucket=self.name, Key=key)["Body"].read()

    def put(self, key, data):
        self.s3.put_object(Bucket=self.name, Key=key, Body=data)

    def delete(self, key):
        self.s3.delete_object(Bucket=self.name, Key=key)

    def upload(self, folder, prefix):
        for path in folder.rglob("*"):
            if path.is_file():
                self.put(f"{prefix}/{path.relative_to(folder)}", path.read_bytes())
        return self.url(prefix)

    def download(self, prefix, folder):
        """As `aws s3 sync` would."""
        for key in self.objects(f"{prefix}/"):
            (path := folder / key.removeprefix(f"{prefix}/")).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(self.get(key))
        return folder


@contextmanager
def using(variables):
    with mock.patch.dict(os.environ, variables):
        yield


def with_variables(variables, function, *args, **kwargs):
    """For `ranks.run(2, with_variables, bucket.variables, function, ...)`."""
    with using(variables):
        return function(*args, **kwargs)


def pytest_addoption(parser):
    parser.addoption("--seaweedfs", action="store_true", help="test buckets on SeaweedFS, whose `weed` is on the PATH")


@pytest.fixture(scope="session")
def s3_server(request):
    with s3_servers.seaweedfs() if request.config.getoption("--seaweedfs") else s3_servers.moto() as port:
        yield port, s3_servers.client(port)


@pytest.fixture
def bucket(s3_server):
    made = Bucket(*s3_server)
    with using(made.variables):
        yield made
    for proxy in made.proxies:
        proxy.close()
