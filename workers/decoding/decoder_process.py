"""Decodes in child processes, so that a photo that crashes or hangs a decoder affects no other photo."""

import contextlib
import queue
import signal
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Collection
from multiprocessing.connection import Connection

from scenetag.pipeline.errors import ServiceUnavailableError, UnreadablePhotoError
from scenetag.pipeline.records import Metadata
from scenetag.workers.decoding.inputs import ResizedInputs, resize_inputs

# Photos with more pixels are decoded one at a time.
LARGE_PHOTO_PIXELS = 64_000_000
_READY, _LARGE = "ready", "large"


class _DecoderProcess:
    def __init__(self, module: str, timeout_seconds: int) -> None:
        parent_socket, child_socket = socket.socketpair()
        with child_socket:
            # Uses subprocess, because Celery's daemonic children cannot use multiprocessing. The new session shields
            # the child from the terminal's SIGINT.
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, str(child_socket.fileno()), str(timeout_seconds)],
                pass_fds=[child_socket.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,  # C decoders print messages that duplicate the photo's error.
                start_new_session=True,
            )
        self.connection = Connection(parent_socket.detach())
        try:
            self.connection.recv()
        except (EOFError, OSError) as error:
            self.kill_process()
            raise ServiceUnavailableError(
                f"The photo decoder did not start. To see the cause, run: {sys.executable} -m {module}"
            ) from error

    def kill_process(self) -> int:
        self.process.kill()
        self.connection.close()
        return self.process.wait()


class DecoderPool:
    """A thread-safe pool of up to `count` decoder processes, started on demand. Each runs `module` as a script."""

    def __init__(self, count: int, *, timeout_seconds: int, module: str = __name__) -> None:
        self._module = module
        self._timeout_seconds = timeout_seconds
        self._large_photo_lock = threading.Lock()
        self._idle_processes: queue.LifoQueue[_DecoderProcess | None] = queue.LifoQueue()
        self._started_processes: weakref.WeakSet[_DecoderProcess] = weakref.WeakSet()
        self._start_lock = threading.Lock()
        self._closed = False
        for _ in range(count):
            self._idle_processes.put(None)

    def decode(self, content: bytes, sides: Collection[int]) -> tuple[Metadata, ResizedInputs]:
        child = self._idle_processes.get()
        try:
            # Two attempts, because an external signal may have killed the first process.
            for _ in range(2):
                child = child or self._start_process()
                try:
                    return self._request_decoding(child, content, sides)
                except (EOFError, OSError):
                    exit_code, child = child.kill_process(), None
        finally:
            self._idle_processes.put(child)
        self._raise_if_closed()
        if exit_code == -signal.SIGALRM:
            raise UnreadablePhotoError(f"decoding took over {self._timeout_seconds} seconds")
        raise UnreadablePhotoError("the photo crashed the decoder or ran it out of memory")

    def _start_process(self) -> _DecoderProcess:
        child = _DecoderProcess(self._module, self._timeout_seconds)
        with self._start_lock:
            self._started_processes.add(child)
        if self._closed:
            child.kill_process()
        self._raise_if_closed()
        return child

    def _raise_if_closed(self) -> None:
        if self._closed:
            raise ServiceUnavailableError("The photo decoders have been stopped.")

    def _request_decoding(
        self, child: _DecoderProcess, content: bytes, sides: Collection[int]
    ) -> tuple[Metadata, ResizedInputs]:
        child.connection.send(sides)
        child.connection.send_bytes(content)
        response = child.connection.recv()
        if response == _LARGE:
            with self._large_photo_lock:
                while response == _LARGE:
                    child.connection.send(_READY)
                    response = child.connection.recv()
        if isinstance(response, UnreadablePhotoError):
            raise response
        metadata, inputs = response
        return metadata, inputs

    def close(self) -> None:
        """Kills all processes. Calls in progress raise ServiceUnavailableError, so their photos do not fail."""
        with self._start_lock:
            self._closed = True
            for child in self._started_processes:
                child.process.kill()
                child.process.wait()


def _serve_requests(connection: Connection, timeout_seconds: int) -> None:
    def wait_for_memory(pixel_count: int) -> None:
        if pixel_count > LARGE_PHOTO_PIXELS:
            signal.alarm(0)
            connection.send(_LARGE)
            connection.recv()
            signal.alarm(timeout_seconds)

    def handle_request(sides: Collection[int], content: bytes) -> tuple[Metadata, ResizedInputs] | UnreadablePhotoError:
        signal.alarm(timeout_seconds)  # SIGALRM's default action terminates the process even inside C code.
        try:
            photo = decode_photo(content, before_decoding=wait_for_memory)
            return photo.metadata, resize_inputs(photo.image, sides)
        except UnreadablePhotoError as error:
            return UnreadablePhotoError(str(error))
        finally:
            signal.alarm(0)

    connection.send(_READY)
    with contextlib.suppress(EOFError):
        while True:
            connection.send(handle_request(connection.recv(), connection.recv_bytes()))


if __name__ == "__main__":
    from scenetag.workers.decoding.decode import decode_photo

    _serve_requests(Connection(int(sys.argv[1])), int(sys.argv[2]))
