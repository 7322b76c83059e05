"""The dashboard as one file, or served live. Neither needs the internet."""

import json
import threading
from collections.abc import Sequence
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from plotly.offline import get_plotlyjs

from nexa_ds.errors import InputError
from nexa_ds.telemetry.charts import _Dashboard

_LOOPBACK = ("127.0.0.1", "localhost", "::1")


def page(content: dict[str, Any] | None) -> str:
    """Render the dashboard's HTML with `content` embedded. With None, the page polls the server for it."""
    before, after = Path(__file__).with_name("dashboard.html").read_text(encoding="utf-8").split("/*CONTENT*/")
    return before.replace("/*PLOTLY*/", get_plotlyjs()) + json.dumps(content).replace("<", "\\u003c") + after


def make_server(run: Path | Sequence[Path], host: str, port: int) -> ThreadingHTTPServer:
    """Create the HTTP server for the live dashboard of one run or several."""
    dashboard, turn = _Dashboard([run] if isinstance(run, Path) else run), threading.Lock()

    def content() -> str:
        with turn:
            try:
                return json.dumps(dashboard.content())
            except InputError as error:
                return json.dumps({"error": str(error)})

    class Handler(BaseHTTPRequestHandler):
        """Serves the page and its JSON content."""

        def do_GET(self) -> None:
            path = urlsplit(self.path).path
            # Blocks DNS rebinding, where another site points its own name at this port.
            if host in _LOOPBACK and urlsplit("//" + self.headers.get("Host", "")).hostname not in _LOOPBACK:
                self.send_error(403, "Use localhost, or serve with --host")
            elif path == "/":
                self._send(page(None), "text/html")
            elif path == "/content.json":
                self._send(content(), "application/json")
            else:
                self.send_error(404)

        def _send(self, text: str, kind: str) -> None:
            with suppress(ConnectionError):  # the page was closed
                self.send_response(200)
                self.send_header("Content-Type", f"{kind}; charset=utf-8")
                self.end_headers()
                self.wfile.write(text.encode())

        def log_message(self, format: str, *args: Any) -> None:
            """Log nothing, since a line for each poll would fill the terminal."""

    try:
        server = ThreadingHTTPServer((host, port), Handler)
    except OSError as error:
        raise InputError(
            f"Cannot listen on {host}:{port} ({error.strerror}). Choose another --port or --host."
        ) from None
    threading.Thread(target=content, daemon=True).start()  # long logs are read while the browser opens
    return server
