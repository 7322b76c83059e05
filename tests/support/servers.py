"""A web server, moto's S3 and a stand-in for the Hub's data set API, all on loopback, over a folder."""

import hashlib
import json
import re
import threading
import urllib.error
import urllib.request
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit


class Files(SimpleHTTPRequestHandler):
    """Python's own server, with what `server` asks for: ranges, no stated size, a secret, dropped connections."""

    def log_message(self, *_):
        pass

    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        if self.server.secret and self.server.secret not in self.path + self.headers.get("Authorization", ""):
            return self.send_error(403)
        path = Path(self.translate_path(self.path))
        if not path.is_file():
            return super().do_GET() if self.command == "GET" else super().do_HEAD()
        body, status = path.read_bytes(), 200
        headers = {"ETag": hashlib.md5(body).hexdigest()}
        if self.server.ranges and (asked := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))):
            headers["Content-Range"] = f"bytes {asked[1]}-{asked[2]}/{len(body)}"
            body, status = body[int(asked[1]) : int(asked[2]) + 1], 206
        if self.server.states_size:
            headers["Content-Length"] = len(body)
        self.answer(status, headers, body)

    def answer(self, status, headers, body):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            if len(body) > 200 and self.server.on_body(self.path) == "drop":
                body = body[: len(body) // 2]
            self.wfile.write(body)


class Proxy(Files):
    """Passes requests on to `server.target`, so that S3's connections can be dropped too."""

    def do_GET(self):
        request = urllib.request.Request(self.server.target + self.path, None, dict(self.headers), method=self.command)
        try:
            reply = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request)
        except urllib.error.HTTPError as error:
            reply = error
        self.answer(reply.status, {k: v for k, v in reply.headers.items() if k not in ("Server", "Date")}, reply.read())


class Hub(Files):
    """The folder is the data set lab/set."""

    def translate_path(self, path):
        return super().translate_path(re.sub(r"^/datasets/lab/set/resolve/\w+", "", path))

    def do_GET(self):
        url = urlsplit(self.path)
        if not url.path.startswith("/api/"):
            return super().do_GET()
        if not url.path.startswith("/api/datasets/lab/set"):
            return self.answer(404, {"X-Error-Code": "RepoNotFound"}, b"")
        if "/tree/" not in url.path:
            return self._json({"id": "lab/set", "sha": "0" * 40})
        folder = Path(super().translate_path(url.path.partition("/tree/main")[2]))
        is_deep = parse_qs(url.query).get("recursive", [""])[0].lower() == "true"
        self._json(list(map(self._entry, folder.glob("**/*" if is_deep else "*"))))

    def _entry(self, path):
        content = path.read_bytes() if path.is_file() else b""
        kind, name = "file" if path.is_file() else "directory", str(path.relative_to(self.directory))
        return {"type": kind, "path": name, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}

    def _json(self, value):
        body = json.dumps(value).encode()
        self.answer(200, {"Content-Type": "application/json", "Content-Length": len(body)}, body)


@contextmanager
def serving(folder, handler=Files, **settings):
    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(handler, directory=str(folder)))
    vars(server).update({"ranges": True, "states_size": True, "secret": "", "on_body": lambda path: None} | settings)
    server.handle_error = lambda *_: None  # a client that has seen enough hangs up
    server.url = f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()


def dropping_once():
    """An `on_body` that drops the first connection for each file midway. Its `dropped` lists them."""

    def on_body(path):
        if path not in on_body.dropped:
            on_body.dropped.append(path)
            return "drop"

    on_body.dropped = []
    return on_body
