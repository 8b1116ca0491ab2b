"""The shared AWS clients."""

import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from turnkeep.clients import aws_client


class EchoPort(BaseHTTPRequestHandler):
    """Answers with the caller's port, which names its connection."""

    protocol_version = "HTTP/1.1"

    def do_POST(self):
        body = str(self.client_address[1]).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def test_a_connection_is_reused_but_not_after_the_process_was_frozen(monkeypatch):
    def connection():
        client = aws_client("lambda", endpoint_url=f"http://127.0.0.1:{server.server_port}")
        return client.invoke(FunctionName="tool")["Payload"].read()

    with ThreadingHTTPServer(("127.0.0.1", 0), EchoPort) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        first, second = connection(), connection()
        thawed_at = time.time() + 400
        monkeypatch.setattr(time, "time", lambda: thawed_at)
        third, fourth = connection(), connection()
        server.shutdown()

    assert first == second != third == fourth
