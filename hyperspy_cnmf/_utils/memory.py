"""Refusing work that cannot fit in memory."""

import math
from pathlib import Path

import psutil

# The limit of a container, under cgroup v2 and v1. An unlimited one reads "max".
CGROUP_LIMIT_PATHS = (
    Path("/sys/fs/cgroup/memory.max"),
    Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"),
)


def get_available_memory() -> float:
    """Bytes that this process can still use, within the machine and any container."""
    texts = [path.read_text().strip() for path in CGROUP_LIMIT_PATHS if path.is_file()]
    limit = min((int(text) for text in texts if text.isdigit()), default=math.inf)
    usage = psutil.Process().memory_info()
    used = usage.rss - getattr(usage, "shared", 0)  # Mapped file pages can be reclaimed.
    return float(min(psutil.virtual_memory().available, limit - used))


def require_memory(byte_count: float, subject: str, remedy: str) -> None:
    """Raise ``MemoryError`` if `subject` requires more than the available memory."""
    available = get_available_memory()
    if byte_count > available:
        raise MemoryError(
            f"{subject} requires {byte_count / 2**30:.1f} GiB; {available / 2**30:.1f} GiB is "
            f"available. {remedy}"
        )
