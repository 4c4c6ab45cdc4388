"""The number of usable cores, and process groups that are killed when their parent process exits."""

import os
import signal
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager

_watchdogs: set[subprocess.Popen[bytes]] = set()


def count_cores() -> int:
    """Return the number of CPUs that this process may use."""
    return os.process_cpu_count() or 1


@contextmanager
def create_process_group() -> Iterator[int]:
    """Yield the ID of a process group that is killed when the context exits, or when this process dies.

    Its leader is a watchdog that waits for end-of-file on a pipe, so no signal handler is needed.
    """
    command = ["/bin/sh", "-c", "read line; kill -s KILL 0"]
    output = subprocess.DEVNULL
    with subprocess.Popen(
        command, bufsize=0, stdin=subprocess.PIPE, stdout=output, stderr=output, process_group=0
    ) as watchdog:
        _watchdogs.add(watchdog)
        try:
            yield watchdog.pid
        finally:
            _watchdogs.discard(watchdog)
            os.killpg(watchdog.pid, signal.SIGKILL)


def kill_process_groups() -> None:
    """Kill every group from ``create_process_group``, by closing this process's end of each watchdog's pipe."""
    for watchdog in list(_watchdogs):
        if watchdog.stdin:
            watchdog.stdin.close()


# In a forked child, this closes only the inherited copies, which would keep the pipes open after the parent's death.
os.register_at_fork(after_in_child=kill_process_groups)
