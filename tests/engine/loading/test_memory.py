"""Free memory, from made-up /proc and cgroup files."""

import pytest

from streamsvc.engine.loading.memory import free_host_bytes


@pytest.mark.parametrize(
    ("files", "free"),
    [
        ({"proc/self/cgroup": "0::/a/b", "a/b/memory.max": "max"}, 8192),
        ({"proc/self/cgroup": "0::/a/b", "a/memory.max": "5000", "a/memory.current": "1000"}, 4000),
        (
            {"proc/self/cgroup": "0::/", "memory.max": "900", "memory.current": "800"}
            | {"memory.stat": "active_file 1\ninactive_file 300"},
            400,
        ),
        (
            {"proc/self/cgroup": "4:memory:/docker/x\n3:cpu:/"}
            | {"memory/memory.limit_in_bytes": "700", "memory/memory.usage_in_bytes": "100"},
            600,
        ),
    ],
)
def test_free_memory_counts_a_containers_limit(tmp_path, files, free):
    for name, text in (files | {"proc/meminfo": "MemTotal: 99 kB\nMemAvailable: 8 kB"}).items():
        path = tmp_path / ("" if name.startswith("proc") else "sys/fs/cgroup") / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    assert free_host_bytes(tmp_path) == free
