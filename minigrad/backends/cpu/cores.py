"""How many cores this process may keep busy."""

import math
import os
from contextlib import suppress
from pathlib import Path


def allowed_cores(pid: int = 0) -> set[int]:
    """The cores of a process's affinity mask, by default this one's."""
    return os.sched_getaffinity(pid) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def usable_cores(root: Path = Path("/")) -> int:
    """How many cores are allowed, or fewer under a container's CPU quota."""
    return max(1, math.ceil(min([len(allowed_cores()), *_quotas(root)])))


def _quotas(root: Path) -> list[float]:
    """The limits, in cores, of the process's control group and of those above it."""
    quotas, mount = [], root / "sys/fs/cgroup"
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers and "cpu" not in controllers.split(","):
                continue
            top, names = (
                (mount / "cpu", ("cpu.cfs_quota_us", "cpu.cfs_period_us")) if controllers else (mount, ("cpu.max",))
            )
            for group in Path(path), *Path(path).parents:
                with suppress(OSError, ValueError):  # no limit reads "max"
                    words = " ".join((top / group.relative_to("/") / name).read_text() for name in names).split()
                    quota, period = map(int, words)
                    quotas += [quota / period] * (quota > 0)
    return quotas
