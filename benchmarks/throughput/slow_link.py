"""A loopback TCP relay that delays each GET, to simulate the latency of a remote store."""

import contextlib
import socket
import threading
import time

BUFFER_BYTES = 2**20


class SlowLink:
    def __init__(self, port, delay_seconds):
        self._port = port
        self._delay_seconds = delay_seconds
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self.delayed = []
        _start_thread(self._accept_connections)

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept_connections(self):
        with contextlib.suppress(OSError):
            while True:
                _start_thread(self._serve_connection, self._listener.accept()[0])

    def _serve_connection(self, client):
        with client, socket.create_connection(("127.0.0.1", self._port)) as server:
            _start_thread(self._relay_bytes, server, client, False)
            self._relay_bytes(client, server, True)

    def _relay_bytes(self, source, target, carries_requests):
        buffer = memoryview(bytearray(BUFFER_BYTES))
        with contextlib.suppress(OSError):
            target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while length := source.recv_into(buffer):
                if carries_requests and buffer[:4] == b"GET ":
                    self.delayed.append(time.time())
                    time.sleep(self._delay_seconds)
                target.sendall(buffer[:length])
            target.shutdown(socket.SHUT_WR)


def _start_thread(function, *arguments):
    threading.Thread(target=function, args=arguments, daemon=True).start()
