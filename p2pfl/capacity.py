"""The cores and memory that a run may use. In a container that is the container's share, not the host's."""

from pathlib import Path

import psutil

# Versions 2 and 1 of Linux's control groups.
LIMIT_FILES = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


def cores() -> int:
    from joblib.externals.loky import cpu_count  # joblib's own says 1 wherever its pools cannot run

    return cpu_count()


def memory_bytes() -> int:
    """All of it. A limit that followed what happens to be free would make runs differ."""
    limits = (path.read_text().strip() for path in LIMIT_FILES if path.exists())
    return min([psutil.virtual_memory().total, *(int(limit) for limit in limits if limit != "max")])


def free_bytes() -> int:
    return min(psutil.virtual_memory().available, max(0, memory_bytes() - psutil.Process().memory_info().rss))
