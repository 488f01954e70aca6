"""Linux namespaces, through bubblewrap. The watch on time, memory and output is kept from outside."""

import asyncio
import json
import math
import os
import secrets
import selectors
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path

from catherd.spec.errors import NotDone
from catherd.spec.sandbox import Sandbox
from catherd.spec.threads import in_thread
from catherd.tools.sandbox import scratch, seccomp
from catherd.tools.sandbox.job import ENVIRONMENT, WORK, Job, Limit, Outcome

TICK = 0.02
_PATH = "/usr/local/bin:/usr/bin:/bin"
# Not all of /usr, since applications and their settings live in /usr/src and /usr/local/etc.
_SYSTEM = (
    *("/bin", "/lib", "/lib64", "/usr/bin", "/usr/lib", "/usr/lib64", "/usr/libexec", "/usr/share", "/usr/include"),
    *("/usr/local/bin", "/usr/local/lib", "/etc/alternatives", "/etc/ld.so.cache", "/etc/ssl/certs"),
)
# The first process says that the walls stand, and waits until the scratch folder is filled.
_FIRST = 'echo; read _ && "$@"; exit $?'


def lacks(job: Job) -> str | None:
    if sys.platform != "linux" or not seccomp.program():
        return "it needs Linux on x86-64 or AArch64"
    if not (program := shutil.which("bwrap")):
        return "it is not installed (apt install bubblewrap)"
    return _trial(program)


@cache
def _trial(_: str) -> str | None:
    try:
        outcome = _Cell(Job("shell", "true", Sandbox())).run()
    except (NotDone, OSError) as error:
        return f"it does not work here: {error}"
    return None if outcome.ok else f"it does not work here: {outcome.stderr.strip()}"


async def run(job: Job) -> Outcome:
    cell = _Cell(job)
    work = in_thread(cell.run)
    try:
        return await asyncio.shield(work)
    except asyncio.CancelledError:
        cell.cancelled.set()
        await asyncio.wait([work])
        raise


@cache
def _system() -> tuple[list[str], list[Path]]:
    """The programs and libraries that code can read: the system's, and those of this Python."""
    prefixes = dict.fromkeys((sys.base_prefix, os.path.realpath(sys.base_prefix), sys.prefix))
    own = [f"{prefix}/{part}" for prefix in prefixes for part in ("bin", "lib", "lib64", "pyvenv.cfg")]
    options: list[str] = []
    bound: list[Path] = []
    paths = list(dict.fromkeys((*_SYSTEM, *own)))
    # Left to itself, bubblewrap makes the folders on the way for their owner alone.
    for parent in sorted({parent for path in paths for parent in Path(path).parents[:-1]}):
        options += ["--perms", "0755", "--dir", str(parent)]
    for path in paths:
        if os.path.islink(path) and path in _SYSTEM:
            options += ["--symlink", os.readlink(path), path]
        elif os.path.exists(path):
            options += ["--ro-bind", path, path]
            bound.append(Path(path).resolve())
    return options, bound


def _walls(job: Job) -> list[str]:
    system, bound = _system()
    options = [*(f"--unshare-{kind}" for kind in ("ipc", "pid", "net", "uts", "cgroup-try")), "--hostname", "sandbox"]
    options += ["--die-with-parent", "--new-session", "--as-pid-1", "--cap-drop", "ALL"]
    options += ["--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"] if os.geteuid() == 0 else ["--unshare-user"]
    options += ["--proc", "/proc", "--dev", "/dev"]
    for folder in (WORK, "/tmp", "/dev/shm"):  # noqa: S108
        options += ["--perms", "0777", "--size", str(job.walls.disk), "--tmpfs", folder]
    options += system  # after those, since this Python may itself live below /tmp
    if job.hidden and any(job.hidden.is_relative_to(path) for path in bound):
        options += ["--tmpfs", str(job.hidden), "--remount-ro", str(job.hidden)]
    for inside, path in job.mounts.items():
        options += ["--ro-bind", str(path), inside]
    for name, value in (ENVIRONMENT | {"PATH": f"{os.path.dirname(sys.executable)}:{_PATH}"}).items():
        options += ["--setenv", name, value]
    return [*options, "--remount-ro", "/dev", "--remount-ro", "/", "--chdir", WORK]


def _limited(job: Job) -> list[str]:
    """What the code is started under."""
    walls, user = job.walls, 2**30 + secrets.randbelow(2**29)
    limits = {"data": walls.memory, "nproc": walls.processes + 1, "nofile": 256, "core": 0, "msgqueue": 0}
    limits["cpu"] = math.ceil(walls.time * (os.cpu_count() or 1)) + 1
    # The kernel does not count root's processes, so root's code runs as a user that nobody else is.
    demote = ["setpriv", f"--reuid={user}", f"--regid={user}", "--clear-groups", "--inh-caps=-all"]
    return [*demote * (os.geteuid() == 0), "prlimit", *(f"--{name}={value}" for name, value in limits.items())]


class _Cell:
    """One sandbox, from its start to its end, in one thread: bubblewrap dies with the thread that started it."""

    def __init__(self, job: Job) -> None:
        self.job, self.outcome, self.cancelled = job, Outcome("bubblewrap", memory=0), threading.Event()
        self._printed = bytearray(), bytearray()

    def run(self) -> Outcome:
        job, outcome = self.job, self.outcome
        command, given = job.command(sys.executable)
        with ExitStack() as stack:
            process, first = self._start(stack, command)
            # These stay readable after the sandbox has gone.
            work, proc = (self._held(stack, os.open(f"/proc/{first}/root{p}", os.O_RDONLY)) for p in (WORK, "/proc"))
            handle = self._held(stack, os.open(f"/proc/{first}", os.O_RDONLY))  # conda's Python has no pidfd_open
            try:
                try:
                    scratch.fill(Path(f"/proc/self/fd/{work}"), job.files)
                except OSError as error:
                    raise NotDone(f"cannot fill the scratch folder: {error.strerror}") from None
                outcome.stopped = self._watch(process, b"\n" + given, proc)
            finally:
                with suppress(ProcessLookupError, FileNotFoundError):
                    os.stat("stat", dir_fd=handle)  # fails once the id is free for another process
                    os.kill(first, signal.SIGKILL)  # the end of the first process is the end of them all
                _, status, used = os.wait4(process.pid, 0)
                process.returncode = outcome.exit = os.waitstatus_to_exitcode(status)
            outcome.cpu = max(outcome.cpu, used.ru_utime + used.ru_stime)
            scratch.collect(Path(f"/proc/self/fd/{work}"), outcome, job.walls.disk)
        outcome.stdout, outcome.stderr = (each[: job.walls.output].decode(errors="replace") for each in self._printed)
        return outcome

    def _held(self, stack: ExitStack, descriptor: int) -> int:
        stack.callback(os.close, descriptor)
        return descriptor

    def _start(self, stack: ExitStack, command: list[str]) -> tuple[subprocess.Popen[bytes], int]:
        """Gives bubblewrap's process, and the id of the first one inside."""
        with ExitStack() as passed:
            (rules, rules_in), (info_out, info) = os.pipe(), os.pipe()
            told = stack.enter_context(open(info_out, "rb"))
            with open(rules_in, "wb") as file:
                file.write(seccomp.program() or b"")
            ends = self._held(passed, rules), self._held(passed, info)
            options = [*_walls(self.job), "--seccomp", str(rules), "--info-fd", str(info)]
            argv = [str(shutil.which("bwrap")), *options, "sh", "-c", _FIRST, "sh", *_limited(self.job), *command]
            pipe = subprocess.PIPE
            process = subprocess.Popen(argv, 0, stdin=pipe, stdout=pipe, stderr=pipe, pass_fds=ends, env={})  # noqa: S603
        stack.enter_context(process)
        assert process.stdout and process.stderr  # noqa: S101
        if not process.stdout.read(1):
            raise NotDone(process.stderr.read().decode(errors="replace").strip()[-500:])
        return process, json.loads(told.read())["child-pid"]

    def _watch(self, process: subprocess.Popen[bytes], given: bytes, proc: int) -> Limit | None:
        job, began = self.job, time.monotonic()
        assert process.stdin and process.stdout and process.stderr  # noqa: S101
        os.set_blocking(process.stdin.fileno(), False)
        with selectors.DefaultSelector() as selector:
            selector.register(process.stdin, selectors.EVENT_WRITE)
            for stream, printed in zip((process.stdout, process.stderr), self._printed, strict=True):
                selector.register(stream, selectors.EVENT_READ, printed)
            looked = began
            while selector.get_map() and not self.cancelled.is_set():
                for key, _ in selector.select(TICK):
                    if key.data is not None:
                        key.data.extend(more := os.read(key.fd, 65536))
                    else:
                        try:
                            given = more = given[os.write(key.fd, given) :]
                        except BrokenPipeError:
                            more = b""
                    if not more:
                        selector.unregister(key.fileobj)
                        key.fileobj.close()  # type: ignore[union-attr]
                if sum(map(len, self._printed)) > job.walls.output:
                    return "output"
                if (now := time.monotonic()) - looked >= TICK:
                    looked = now
                    if limit := self._measure(proc) or ("time" if now - began > job.walls.time else None):
                        return limit
        return None

    def _measure(self, proc: int) -> Limit | None:
        """The kernel limits each process. This adds them up."""
        ticks = pages = 0
        for name in filter(str.isdigit, os.listdir(proc)):
            with suppress(OSError, IndexError):  # it has just ended
                fields = Path(f"/proc/self/fd/{proc}/{name}/stat").read_bytes().rpartition(b")")[2].split()
                ticks, pages = ticks + sum(map(int, fields[11:15])), pages + int(fields[21])
        outcome, memory = self.outcome, pages * os.sysconf("SC_PAGE_SIZE")
        outcome.cpu, outcome.memory = (
            max(outcome.cpu, ticks / os.sysconf("SC_CLK_TCK")),
            max(outcome.memory or 0, memory),
        )
        if memory > self.job.walls.memory:
            return "memory"
        return "cpu" if self.job.cpu is not None and outcome.cpu > self.job.cpu else None
