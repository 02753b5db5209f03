"""How much more main memory this process can take, as Linux tells it."""

import re
from collections.abc import Iterator
from pathlib import Path

# By a line's controller in /proc/self/cgroup: its mount, limit, use, and the part of that which can go.
_CGROUPS = {
    "": ("", "memory.max", "memory.current", "inactive_file"),
    "memory": ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def free_host_bytes(root: Path = Path("/")) -> int:
    machine = _figure(root / "proc/meminfo", "MemAvailable:") * 1024
    return max(min([machine, *_left_in_cgroups(root)]), 0)


def _left_in_cgroups(root: Path) -> Iterator[int]:
    """A limit may be on any group above ours. In a container, the mount itself is ours."""
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controller, path = line.split(":", 2)
        if controller not in _CGROUPS:
            continue
        mount, limit, used, reclaimable = _CGROUPS[controller]
        own = Path(path.lstrip("/"))
        for group in (root / "sys/fs/cgroup" / mount / folder for folder in (own, *own.parents)):
            if (group / limit).exists() and (most := (group / limit).read_text().strip()) != "max":
                yield (
                    int(most) - int((group / used).read_text()) + _figure(group / "memory.stat", reclaimable)
                )


def _figure(file: Path, name: str) -> int:
    found = re.search(rf"^{name}\s+(\d+)", file.read_text(), re.MULTILINE) if file.exists() else None
    return int(found[1]) if found else 0
