"""The local hub with models on it and a rate limit, and a SOCKS5 proxy in front of it."""

import re
import select
import socket
import socketserver

from tests.support.hub import Hub, InBackground


class ModelHub(Hub):
    def __init__(self):
        super().__init__()
        self.limits = {}  # by a pattern of the method and path: how many more requests get a 429, and its headers
        self.limit = self._refusal

        class Handler(self.RequestHandlerClass):
            def do_GET(self):
                """A model's routes differ from a dataset's only in their start."""
                self.path = re.sub(r"^(/api)?/(?:models/|datasets/)?", r"\1/datasets/", self.path)
                return super().do_GET()

            do_HEAD = do_POST = do_GET

        self.RequestHandlerClass = Handler

    def _refusal(self, request):
        for pattern, (count, headers) in self.limits.items():
            if count and re.search(pattern, " ".join(request)):
                self.limits[pattern] = count - 1, headers
                return headers
        return None


class SocksProxy(InBackground, socketserver.ThreadingTCPServer):
    """Whatever a client asks for, it is connected to the hub."""

    daemon_threads = True

    def __init__(self, hub):
        super().__init__(("127.0.0.1", 0), None)
        self.url = f"socks5://127.0.0.1:{self.server_address[1]}"
        self.connections = 0
        self._hub = hub.server_address

    def finish_request(self, client, _):
        for reply in (b"\5\0", b"\5\0\0\1" + bytes(6)):  # no password is needed; connected
            client.recv(300)
            client.sendall(reply)
        self.connections += 1
        with socket.create_connection(self._hub) as hub:
            while data := (ready := select.select([client, hub], [], [])[0][0]).recv(65_536):
                (hub if ready is client else client).sendall(data)
