"""A reward server on loopback, whose answers a test chooses."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from miles_bundled_graders import remote


@contextmanager
def reward_server(monkeypatch):
    """Its `answer` turns a request into a status and a body. A status of None drops the connection."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.requests.append(request := request | {"path": self.path, "token": self.headers["Authorization"]})
            status, body = server.answer(request)
            if status is not None:
                self.send_response(status)
                if status == 302:
                    self.send_header("Location", "/moved")
                self.end_headers()
                self.wfile.write(str(body).encode())

        def log_message(self, *arguments):
            pass

    monkeypatch.setattr(remote, "RETRY_SECONDS", (0, 0))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.answer = [], lambda request: (200, len(request["response"]) / 4)
        server.url = f"http://127.0.0.1:{server.server_port}/grade"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
