"""CPU time and memory of whole process trees, sampled from outside."""

import contextlib
import os
import threading
import time
from collections import defaultdict

import numpy as np
import psutil

SAMPLE_SECONDS = 0.2
SAMPLES_PER_PROCESS_SCAN = 3
# Reading PSS takes CPU time from the side, so it is read only after RSS grows by this factor.
PSS_GROWTH_THRESHOLD = 1.02
SIDE, DECODERS, BENCHMARK, OTHERS = "the side", "its decoders", "benchmark", "other programs"


class Usage:
    """Samples the servers' usage, and attributes every other descendant of this process to the side."""

    def __init__(self, servers):
        self.peak_bytes = 0
        self._server_names = {server.process.pid: name for name, server in servers.items()}
        self._roles = {}
        self._cpu_seconds = {}
        self._samples = []
        self._peak_resident = 0
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._monitor_processes, daemon=True)
        self._thread.start()

    def close(self):
        self._stopped.set()
        self._thread.join()

    def list_side_processes(self):
        self._find_processes()
        return [process for process, role in self._roles.items() if role in (SIDE, DECODERS)]

    def get_cpu_seconds(self, start, end):
        """Returns the CPU seconds of each role between the timestamps `start` and `end`."""
        timestamps = [timestamp for timestamp, _ in self._samples]
        return {
            role: float(np.diff(np.interp([start, end], timestamps, [totals[role] for _, totals in self._samples]))[0])
            for role in list(self._samples[-1][1])
        }

    def _monitor_processes(self):
        while True:
            is_last_sample = self._stopped.is_set()
            if len(self._samples) % SAMPLES_PER_PROCESS_SCAN == 0:
                self._find_processes()
            self._record_sample()
            if is_last_sample:
                return
            self._stopped.wait(SAMPLE_SECONDS)

    def _find_processes(self):
        self._roles[psutil.Process()] = BENCHMARK
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                # Rechecks SIDE processes: between fork and exec, a child has its parent's command line.
                if self._roles.get(process, SIDE) == SIDE:
                    server = self._server_names.get(process.pid) or self._server_names.get(process.ppid())
                    is_decoder = "scenetag.workers.decoding.decoder_process" in process.cmdline()
                    self._roles[process] = server or (DECODERS if is_decoder else SIDE)

    def _record_sample(self):
        totals, resident = defaultdict(float), {}
        for process, role in list(self._roles.items()):
            with contextlib.suppress(psutil.Error):
                self._cpu_seconds[process] = sum(process.cpu_times()[:2])
                if role in (SIDE, DECODERS):
                    resident[process] = process.memory_info().rss
            totals[role] += self._cpu_seconds.get(process, 0)
        cores = psutil.cpu_times(percpu=True)
        busy = sum(cores[n].user + cores[n].nice + cores[n].system for n in os.sched_getaffinity(0))
        totals[OTHERS] = busy - sum(totals.values())
        self._samples.append((time.time(), totals))
        if sum(resident.values()) > PSS_GROWTH_THRESHOLD * self._peak_resident:
            self._peak_resident = sum(resident.values())
            self.peak_bytes = max(self.peak_bytes, sum(map(_read_pss_bytes, resident)))


def _read_pss_bytes(process):
    """Returns the proportional set size, which counts each shared page once across a process tree."""
    with contextlib.suppress(psutil.Error):
        return process.memory_full_info().pss
    return 0
