"""Real servers on loopback for the mirror tests, and fixtures that start them."""

import os
import shutil
import socket
import ssl
import subprocess
import threading
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from ipaddress import ip_address

import pytest
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from tests.support.processes import free_port, wait_until

KEY, SECRET = "organiser", "not-a-secret"


class WebServer(ThreadingHTTPServer):
    """Serves a folder. While `fault` is set, that function answers instead."""

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), partial(_Handler, directory=folder))
        self.folder = folder
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.fault = None
        self.tls = None
        self.requests = []
        self.connections = 0
        self.proposer = threading.Event()

    def verify_request(self, request, address):
        self.connections += 1
        return True

    def use_tls(self, pem):
        """With a self-signed certificate, which it saves with its key."""
        key, name, now = (
            ec.generate_private_key(ec.SECP256R1()),
            x509.Name.from_rfc4514_string("CN=mirror"),
            datetime.now(UTC),
        )
        builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - timedelta(1), now + timedelta(1))
        builder = builder.add_extension(x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))]), False)
        secret = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
        pem.write_bytes(secret + builder.sign(key, SHA256()).public_bytes(Encoding.PEM))
        self.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.tls.load_cert_chain(pem)
        self.url = self.url.replace("http:", "https:")

    def get_request(self):
        connection, address = super().get_request()
        return self.tls.wrap_socket(connection, server_side=True) if self.tls else connection, address

    def files_asked(self):
        return [request.path.rpartition("/")[2] for request in self.requests]


class _Handler(SimpleHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self)
        with suppress(ConnectionError):
            (self.server.fault or SimpleHTTPRequestHandler.do_GET)(self)

    def content(self):
        return (self.server.folder / self.path.partition("?")[0].lstrip("/")).read_bytes()

    def answer(self, body=b"", status=200, **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def dead_url():
    return f"http://127.0.0.1:{free_port().rpartition('/')[2]}"


@contextmanager
def serving(folder):
    with WebServer(folder) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.proposer.set()
            server.shutdown()


@contextmanager
def serving_s3(folder):
    """Yields the endpoint. Each subfolder is a bucket."""
    usage = shutil.which("rclone") and subprocess.run(["rclone", "serve", "s3", "--help"], capture_output=True).stdout
    if b"--auth-key" not in (usage or b""):
        pytest.skip("needs rclone 1.65 or newer as an S3 server")
    port = int(free_port().rpartition("/")[2])
    command = ["rclone", "serve", "s3", folder, "--addr", f"127.0.0.1:{port}", "--auth-key", f"{KEY},{SECRET}"]

    def listens():
        assert server.poll() is None, "rclone has ended"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen([*command, "--config", os.devnull, "--quiet"]) as server:
        try:
            wait_until(listens, "rclone to listen")
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()


@pytest.fixture
def serve():
    with ExitStack() as stack:
        yield lambda folder: stack.enter_context(serving(folder))


@pytest.fixture
def aws(monkeypatch):
    """Points AWS's libraries at an endpoint, and at nothing else."""
    for name in [name for name in os.environ if name.startswith("AWS_") or name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")

    def use(endpoint, secret=SECRET):
        monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
        if secret:
            monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEY)
            monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", secret)

    return use
