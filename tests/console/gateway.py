"""A reverse proxy on loopback that adds a path prefix, and can drop its connections."""

import http.client
import socket
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

PREFIX = "/v1-stage"


class Gateway(ThreadingHTTPServer):
    """`paths` lists every request. With `buffers`, a stream arrives all at once."""

    request_queue_size = 64

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.upstream = urlsplit(upstream).netloc
        self.url = f"http://127.0.0.1:{self.server_port}{PREFIX}"
        self.paths, self.connections = [], set()
        self.is_down = self.buffers = False

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.go_down()
        self.shutdown()
        self.server_close()

    def go_down(self):
        """Break every connection, and each new one until `is_down` is set back."""
        self.is_down = True
        for connection in list(self.connections):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)


class _Relay(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def relay(self):
        self.close_connection = True
        self.server.paths.append(self.path)
        if self.server.is_down:
            return
        if not self.path.startswith(PREFIX + "/"):
            self.send_error(403)
            return
        self.server.connections.add(self.connection)
        upstream = http.client.HTTPConnection(self.server.upstream)
        with suppress(OSError):
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            upstream.request(self.command, self.path.removeprefix(PREFIX), body, dict(self.headers))
            self._answer(upstream.getresponse())
        upstream.close()

    do_GET = do_POST = do_PATCH = do_DELETE = relay

    def _answer(self, response):
        pieces = [response.read()] if self.server.buffers else iter(response.read1, b"")
        self.send_response_only(response.status)
        for name, value in response.getheaders():
            if name.lower() not in ("content-length", "transfer-encoding", "connection"):
                self.send_header(name, value)
        self.send_header("transfer-encoding", "chunked")
        self.send_header("connection", "close")
        self.end_headers()
        for piece in filter(None, pieces):
            self.wfile.write(b"%x\r\n%s\r\n" % (len(piece), piece))
        self.wfile.write(b"0\r\n\r\n")
