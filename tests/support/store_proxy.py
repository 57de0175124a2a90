"""A loopback proxy that injects faults into the responses of the tests' S3 server."""

import contextlib
import http.client
import http.server
import threading
from collections import Counter

SLOW_DOWN = b"<Error><Code>SlowDown</Code><Message>Please reduce your request rate.</Message></Error>"


class StoreProxy(http.server.ThreadingHTTPServer):
    """Set `fault` to None, "down", "503" or "short" (a truncated body). Listings block while `may_list` is clear.

    `refusals` maps a substring of an object's path to the HTTP status and the error code that its reads get.
    """

    request_queue_size = 128

    def __init__(self, s3):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.store_port = s3.port
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.fault = None
        self.refusals = {}
        self.reads = Counter()
        self.may_list = threading.Event()
        self.may_list.set()
        self.listing_waits = threading.Event()
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def close(self):
        self.may_list.set()
        self.shutdown()
        self.server_close()


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self.store = http.client.HTTPConnection("127.0.0.1", self.server.store_port)
        with contextlib.closing(self.store), contextlib.suppress(ConnectionError):  # Tests kill clients.
            super().handle()

    def do_GET(self):
        proxy, fault = self.server, self.server.fault
        if "list-type" not in self.path:
            proxy.reads[self.path] += 1
        elif "max-keys" not in self.path and not proxy.may_list.is_set():
            proxy.listing_waits.set()
            proxy.may_list.wait()
        self.close_connection = fault in ("down", "short")
        if fault == "down":
            return
        refusal = next((value for part, value in proxy.refusals.items() if part in self.path.partition("?")[0]), None)
        if refusal:
            body = f"<Error><Code>{refusal[1]}</Code><Message>Refused.</Message></Error>".encode()
            status, headers = refusal[0], [("Content-Length", len(body))]
        elif fault == "503":
            status, headers, body = 503, [("Content-Length", len(SLOW_DOWN))], SLOW_DOWN
        else:
            # The Host header is forwarded unchanged, because the signature covers it.
            self.store.request("GET", self.path, headers=dict(self.headers))
            response = self.store.getresponse()
            status, headers, body = response.status, response.getheaders(), response.read()
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body[: len(body) // 2] if fault == "short" else body)

    def log_message(self, *_):
        pass
