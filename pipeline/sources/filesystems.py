"""Identifies the file system that holds a directory, so that an unmounted disk is not mistaken for an emptied one."""

import os

import psutil


class MountTable:
    """A snapshot of this process's mount points. Unlike `st_dev`, it also shows bind mounts."""

    def __init__(self) -> None:
        self._mount_points = {partition.mountpoint for partition in psutil.disk_partitions(all=True)}

    def is_mount_point(self, path: str) -> bool:
        return path.rstrip("/") in self._mount_points

    def identify_filesystem(self, path: str) -> str:
        """Returns the id and the mount point of the file system of `path`, or of its nearest accessible ancestor."""
        mount_point = os.path.realpath(path)
        while mount_point != "/" and not (mount_point in self._mount_points and os.path.exists(mount_point)):
            mount_point = os.path.dirname(mount_point)
        try:
            filesystem_id = os.statvfs(mount_point).f_fsid
        except OSError:
            filesystem_id = 0
        return f"{filesystem_id:x} {os.fsencode(mount_point).decode(errors='backslashreplace')}"

    def is_mounted(self, filesystem: str) -> bool:
        """`filesystem` is a result of `identify_filesystem`."""
        return self.identify_filesystem(filesystem.partition(" ")[2]) == filesystem
