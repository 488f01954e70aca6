"""Who holds a lease, and whether that process still lives."""

import os
import socket
from contextlib import suppress
from functools import cache
from pathlib import Path


@cache
def _machine() -> str:
    """Containers can share a host name and a store without sharing process ids."""
    with suppress(OSError):
        return f"{socket.gethostname()}-{Path('/proc/self/ns/pid').stat().st_ino}"
    return socket.gethostname()


def new_worker() -> str:
    return f"{_machine()}:{os.getpid()}:{os.urandom(3).hex()}"


def is_alive(worker: str) -> bool | None:
    """None where it cannot be told from here."""
    machine, pid, _ = worker.rsplit(":", 2)
    if machine != _machine() or os.name != "posix":
        return None
    try:
        os.kill(int(pid), 0)
    except ProcessLookupError:
        return False
    except PermissionError:
        return True
    with suppress(OSError):  # a killed process keeps its id until its parent asks after it
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][:1] != "Z"
    return True
