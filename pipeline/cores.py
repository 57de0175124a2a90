"""CPU count, CPU features and the scheduling policy of this process."""

import contextlib
import math
import os
import sys
from pathlib import Path

CGROUPS = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")


def count_usable_cores(cgroups: Path = CGROUPS, own_cgroups: Path = OWN_CGROUPS) -> int:
    """The size of the CPU affinity mask, capped by any cgroup CPU quota."""
    if sys.platform != "linux":
        return os.cpu_count() or 1
    return min([len(os.sched_getaffinity(0)), *_read_cpu_limits(cgroups, own_cgroups)])


def enable_batch_scheduling() -> None:
    """Sets SCHED_BATCH, so this thread and those that it starts preempt no other on waking. Priority is unchanged.

    Otherwise each downloaded chunk preempts inference, which then has to refill the CPU caches.
    """
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # Some sandboxes have only one policy.
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def has_cpu_flag(name: str) -> bool:
    """Whether /proc/cpuinfo contains `name`, which may be part of a flag, such as `vnni`."""
    cpuinfo = Path("/proc/cpuinfo")
    return cpuinfo.exists() and name in cpuinfo.read_text()


def _read_cpu_limits(cgroups: Path, own_cgroups: Path) -> list[int]:
    """A limit may be set on the process's own group or on any above it, in version 2 or version 1 of cgroups."""
    limits = []
    for line in own_cgroups.read_text().splitlines() if own_cgroups.exists() else []:
        _, controllers, group = line.split(":", 2)
        names = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
        for level in (Path(group), *Path(group).parents):
            directory = cgroups / controllers / level.relative_to("/")
            with contextlib.suppress(OSError):
                quota, period = " ".join((directory / name).read_text() for name in names).split()
                if quota not in ("max", "-1"):
                    limits.append(math.ceil(int(quota) / int(period)))
    return limits
