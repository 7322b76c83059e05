"""The dashboard as one file, or served live. Neither needs the internet."""

import ipaddress
import json
import secrets
import socket
import threading
from collections.abc import Sequence
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, urlsplit

from plotly.offline import get_plotlyjs

from nexa_ds.dashboard.charts import Dashboard
from nexa_ds.errors import InputError

_LOOPBACK = ("127.0.0.1", "localhost", "::1")


def page(content: dict[str, Any] | None) -> str:
    """Render the dashboard's HTML with `content` embedded. With None, the page polls the server for it."""
    before, after = Path(__file__).with_name("dashboard.html").read_text(encoding="utf-8").split("/*CONTENT*/")
    return before.replace("/*PLOTLY*/", get_plotlyjs()) + json.dumps(content).replace("<", "\\u003c") + after


def is_loopback(address: str) -> bool:
    """Whether only this machine can reach a server that is bound to the IP address."""
    return ipaddress.ip_address(address).is_loopback


class DashboardServer(ThreadingHTTPServer):
    """Serves the live dashboard. Beyond loopback, it answers only requests that hold the token in its `address`."""

    def __init__(self, runs: Sequence[Path], host: str, port: int) -> None:
        if ":" in host:
            self.address_family = socket.AF_INET6
        super().__init__((host, port), _Handler)
        self.host, self._dashboard, self._turn = host, Dashboard(runs), threading.Lock()
        self.token = "" if is_loopback(self.socket.getsockname()[0]) else secrets.token_urlsafe(24)

    @property
    def address(self) -> str:
        """What to open in a browser."""
        host = socket.gethostname() if self.host in ("", "0.0.0.0", "::") else self.host
        root = f"http://[{host}]:{self.server_port}/" if ":" in host else f"http://{host}:{self.server_port}/"
        return f"{root}?token={self.token}" if self.token else root

    def content(self) -> str:
        with self._turn:
            try:
                return json.dumps(self._dashboard.content())
            except InputError as error:
                return json.dumps({"error": str(error)})


class _Handler(BaseHTTPRequestHandler):
    """Serves the page and its JSON content."""

    server: DashboardServer

    def do_GET(self) -> None:
        path = urlsplit(self.path).path
        if refusal := self._refusal():
            self.send_error(403, refusal)
        elif path == "/":
            self._send(page(None), "text/html")
        elif path == "/content.json":
            self._send(self.server.content(), "application/json")
        else:
            self.send_error(404)

    def _refusal(self) -> str:
        if token := self.server.token:
            given = parse_qs(urlsplit(self.path).query).get("token", [""])[0]
            if not secrets.compare_digest(given.encode(), token.encode()):
                return "Open the address that `nexa dashboard` printed, with its token"
        # Blocks DNS rebinding, where another site points its own name at this port.
        elif urlsplit("//" + self.headers.get("Host", "")).hostname not in (*_LOOPBACK, self.server.host.lower()):
            return "Use localhost, or serve with --host"
        return ""

    def _send(self, text: str, kind: str) -> None:
        with suppress(ConnectionError):  # the page was closed
            self.send_response(200)
            self.send_header("Content-Type", f"{kind}; charset=utf-8")
            self.send_header("Referrer-Policy", "no-referrer")
            self.end_headers()
            self.wfile.write(text.encode())

    def log_message(self, format: str, *args: Any) -> None:
        """Log nothing, since a line for each poll would fill the terminal."""


def make_server(runs: Sequence[Path], host: str, port: int) -> DashboardServer:
    """Create the HTTP server for the live dashboard of one run or several."""
    try:
        server = DashboardServer(runs, host, port)
    except OSError as error:
        raise InputError(
            f"Cannot listen on {host}:{port} ({error.strerror}). Choose another --port or --host."
        ) from None
    threading.Thread(target=server.content, daemon=True).start()  # long logs are read while the browser opens
    return server
