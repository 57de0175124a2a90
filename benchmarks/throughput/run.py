"""One run of one side: its processes, its database and its measurements."""

import contextlib
import os
import subprocess
import tempfile
import time
from pathlib import Path

import psutil
import psycopg2
import redis

from benchmarks.throughput.usage import OTHERS, Usage

ROOT = Path(__file__).resolve().parents[2]
POLL_SECONDS = 0.25
STALL_TIMEOUT_SECONDS = 600


class RunFailedError(Exception):
    pass


class Run(contextlib.ExitStack):
    def __init__(self, testbed, photos, models):
        super().__init__()
        self.testbed, self.photos, self.models = testbed, photos, models
        self.database_url = testbed.create_database()
        self._connection = self.enter_context(contextlib.closing(psycopg2.connect(self.database_url)))
        self._connection.autocommit = True
        redis.Redis.from_url(testbed.redis.url).flushall()
        # Also the working directory, so that no `.env` is read.
        self._directory = Path(
            self.enter_context(tempfile.TemporaryDirectory(prefix="bench-", ignore_cleanup_errors=True))
        )
        self._log = self.enter_context((self._directory / "log").open("a"))
        self._processes = []
        self._usage = self.enter_context(contextlib.closing(Usage(testbed.servers)))
        self.callback(self._kill_processes)
        self._launched_at = None

    def execute_sql(self, query, *parameters):
        with self._connection.cursor() as cursor:
            cursor.execute(query, parameters)
            return cursor.fetchall() if cursor.description else None

    def query_scalar(self, query, *parameters):
        return self.execute_sql(query, *parameters)[0][0]

    def start_process(self, *command, stdout=None, **variables):
        self._launched_at = self._launched_at or time.time()
        paths = {"PYTHONPATH": ROOT, "RAY_TMPDIR": self._directory, "SCENETAG_DATABASE_URL": self.database_url}
        environment = {name: str(value) for name, value in {**os.environ, **paths, **variables}.items()}
        process = subprocess.Popen(
            command, stdout=stdout or self._log, stderr=self._log, cwd=self._directory, env=environment
        )
        self._processes.append(process)
        return process

    def capture_output(self, *command, **variables):
        process = self.start_process(*command, stdout=subprocess.PIPE, **variables)
        output = process.communicate()[0]
        if process.returncode:
            raise self._build_error(f"the process exited with status {process.returncode}")
        return output

    def count_tagged(self, photos):
        return self.query_scalar(
            "SELECT count(*) FROM photos WHERE status = 'tagged' AND starts_with(uri, %s)", photos.uri
        )

    def wait_until_tagged(self, photos, process):
        tagged_count, progressed_at = 0, time.monotonic()
        while True:
            has_exited = process.poll() is not None
            if (tagged := self.count_tagged(photos)) >= photos.count:
                return
            if tagged > tagged_count:
                tagged_count, progressed_at = tagged, time.monotonic()
            if has_exited or time.monotonic() - progressed_at > STALL_TIMEOUT_SECONDS:
                raise self._build_error(f"it stopped at {tagged} of {photos.count} photos")
            time.sleep(POLL_SECONDS)

    def get_finish_time_range(self, table):
        """Returns the finish times of the first and the last photo."""
        return self.execute_sql(
            f"SELECT date_part('epoch', min(finished_at)), date_part('epoch', max(finished_at)) FROM {table}"
        )[0]

    def compute_metrics(self, *, first_at, start, end):
        self._usage.close()
        cpu, seconds = self._usage.get_cpu_seconds(start, end), end - start
        others = cpu.pop(OTHERS)
        return {
            "photos": self.photos.count,
            "seconds": seconds,
            "photos_per_second": self.photos.count / seconds,
            "first_photo_seconds": first_at - self._launched_at,
            "peak_memory_bytes": self._usage.peak_bytes,
            "cpu_ms_per_photo": {role: 1000 * used / self.photos.count for role, used in cpu.items()},
            "cores_used": sum(cpu.values()) / seconds,
            "cores_used_by_other_programs": max(others / seconds, 0),
        }

    def _build_error(self, reason):
        return RunFailedError(f"{reason}. The end of its log:\n{(self._directory / 'log').read_text()[-4000:]}")

    def _kill_processes(self):
        processes = self._usage.list_side_processes()
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        for process in self._processes:
            process.wait()
