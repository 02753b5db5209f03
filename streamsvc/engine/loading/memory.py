"""Finds how much more main memory this process can take, from Linux's /proc and its cgroup limits."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple


class _CgroupFiles(NamedTuple):
    """Where one version of cgroups keeps its figures for memory."""

    mount: str  # under /sys/fs/cgroup
    limit_file: str
    usage_file: str
    reclaimable_key: str  # in memory.stat: the part of the usage that the kernel can free


_CGROUP_V1 = _CgroupFiles(
    mount="memory",
    limit_file="memory.limit_in_bytes",
    usage_file="memory.usage_in_bytes",
    reclaimable_key="total_inactive_file",
)
_CGROUP_V2 = _CgroupFiles(
    mount="", limit_file="memory.max", usage_file="memory.current", reclaimable_key="inactive_file"
)
_FILES_BY_CONTROLLER = {"memory": _CGROUP_V1, "": _CGROUP_V2}  # as /proc/self/cgroup names the controller


def free_host_bytes(root: Path = Path("/")) -> int:
    free_on_machine = _read_number(root / "proc/meminfo", "MemAvailable:") * 1024
    free = min([free_on_machine, *_free_under_cgroup_limits(root)])
    return max(free, 0)


def _free_under_cgroup_limits(root: Path) -> Iterator[int]:
    """Yield the bytes left under each limit that applies to this process."""
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controller, path = line.split(":", 2)
        files = _FILES_BY_CONTROLLER.get(controller)
        if files is None:
            continue
        # Any ancestor of our group may have a limit. In a container, our group is the mount's root.
        own_group = Path(path.lstrip("/"))
        for group in (own_group, *own_group.parents):
            free = _free_in_cgroup(root / "sys/fs/cgroup" / files.mount / group, files)
            if free is not None:
                yield free


def _free_in_cgroup(folder: Path, files: _CgroupFiles) -> int | None:
    """None if the group has no limit."""
    limit_file = folder / files.limit_file
    if not limit_file.exists():
        return None
    limit = limit_file.read_text().strip()
    if limit == "max":
        return None
    usage = int((folder / files.usage_file).read_text())
    reclaimable = _read_number(folder / "memory.stat", files.reclaimable_key)
    return int(limit) - usage + reclaimable


def _read_number(file: Path, key: str) -> int:
    """The number on the line that starts with `key`, or 0 if there is no such line or file."""
    if not file.exists():
        return 0
    found = re.search(rf"^{key}\s+(\d+)", file.read_text(), re.MULTILINE)
    return int(found[1]) if found else 0
