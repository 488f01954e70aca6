"""Docker or Podman: a container for each call, from an image that is already there."""

import asyncio
import io
import secrets
import shutil
import subprocess
import tarfile
import tempfile
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

from catherd.spec.errors import NotDone
from catherd.spec.threads import in_thread
from catherd.tools.sandbox import scratch
from catherd.tools.sandbox.job import ENVIRONMENT, MAX_FILES, WORK, Job, Outcome

GRACE = 20.0  # for starting and removing the container
KILLED = 137
# The scratch folder is memory of a fixed size, which goes with the container, so it comes back as an archive.
_SCRIPT = (
    'cp -R /input/. . && { timeout -s KILL "$0" "$@" >/tmp/stdout 2>/tmp/stderr; status=$?;'
    " tar -cf - -C / tmp/stdout tmp/stderr scratch 2>/dev/null; exit $status; }"
)


class Container:
    def __init__(self, program: str) -> None:
        self.program = program

    def lacks(self, job: Job) -> str | None:
        if job.walls.hosts:
            return "it cannot give a tool some hosts and no others"
        if not (program := shutil.which(self.program)):
            return "it is not installed"
        return _trial(program, job.walls.image)

    def command(self, job: Job, name: str, given: Path, seconds: float) -> list[str]:
        walls = job.walls
        options = [
            *("--rm", "--interactive", f"--name={name}", "--pull=never", "--network=none", "--read-only"),
            *("--cap-drop=ALL", "--security-opt=no-new-privileges", "--user=65534:65534", "--log-driver=none"),
            *("--cpus=1", f"--memory={walls.memory}", f"--memory-swap={walls.memory}", f"--workdir={WORK}"),
            *(f"--pids-limit={walls.processes + 2}", "--entrypoint=sh"),
            *(f"--tmpfs={at}:exec,mode=1777,size={walls.disk}" for at in (WORK, "/tmp")),  # noqa: S108
            *(f"--volume={path}:{at}:ro" for at, path in {**job.mounts, "/input": given}.items()),
            *(f"--env={key}={value}" for key, value in ENVIRONMENT.items()),
            # Both engines pass their own proxy settings on, and those can hold a password.
            *(
                f"--env={case(f'{kind}_proxy')}="
                for kind in ("http", "https", "ftp", "all")
                for case in (str, str.upper)
            ),
        ]
        return [self.program, "run", *options, walls.image, "-c", _SCRIPT, f"{seconds:g}", *job.command("python3")[0]]

    async def run(self, job: Job) -> Outcome:
        walls, name, outcome = job.walls, f"catherd-{secrets.token_hex(8)}", Outcome(self.program)
        seconds, pipe = min(walls.time, walls.time if job.cpu is None else max(job.cpu, 0.01)), subprocess.PIPE
        archive, most = bytearray(), 2 * walls.disk + 2048 * MAX_FILES
        with tempfile.TemporaryDirectory(prefix="catherd-") as folder, tempfile.TemporaryFile() as stdin:
            (given := Path(folder, "input")).mkdir()
            given.chmod(0o755)
            await in_thread(lambda: scratch.fill(given, job.files))
            stdin.write(job.command("python3")[1])
            stdin.seek(0)
            argv, began = self.command(job, name, given, seconds), time.monotonic()
            process = await asyncio.create_subprocess_exec(*argv, stdin=stdin, stdout=pipe, stderr=pipe)
            assert process.stdout and process.stderr  # noqa: S101
            try:
                async with asyncio.timeout(seconds + GRACE):
                    while len(archive) <= most and (more := await process.stdout.read(65536)):
                        archive += more
                    outcome.stopped = "disk" if len(archive) > most else None
                    outcome.exit = 1 if outcome.stopped else await process.wait()
            except TimeoutError:
                outcome.exit = KILLED
            finally:
                if process.returncode is None:
                    await self._remove(name, process)
            outcome.cpu = time.monotonic() - began  # it has one core, so this is the most that it can have used
            if not archive and outcome.exit != KILLED:
                raise NotDone(f"{self.program} failed: {(await process.stderr.read(2000)).decode(errors='replace')}")
        if outcome.exit == KILLED:
            outcome.stopped = "memory" if outcome.cpu < seconds else "time" if seconds == walls.time else "cpu"
        await in_thread(lambda: _unpack(bytes(archive), outcome, job))
        return outcome

    async def _remove(self, name: str, client: asyncio.subprocess.Process) -> None:
        """Ending the client alone would leave the container running."""
        argv = [self.program, "rm", "--force", name]
        await in_thread(lambda: subprocess.run(argv, capture_output=True, timeout=GRACE, check=False))  # noqa: S603
        with suppress(ProcessLookupError):
            client.kill()


@cache
def _trial(program: str, image: str) -> str | None:
    try:
        done = subprocess.run([program, "image", "inspect", image], capture_output=True, timeout=GRACE, check=False)  # noqa: S603
    except OSError, subprocess.TimeoutExpired:
        return "it does not answer"
    return f"start its engine, and run `{Path(program).name} pull {image}`" if done.returncode else None


def _unpack(archive: bytes, outcome: Outcome, job: Job) -> None:
    """Read in memory, so that no name in it ever becomes a path here."""
    room = job.walls.disk
    with suppress(tarfile.TarError), tarfile.open(fileobj=io.BytesIO(archive), mode="r:") as tar:
        for member in filter(tarfile.TarInfo.isfile, tar):
            top, _, name = member.name.partition("/")
            file = tar.extractfile(member) or io.BytesIO()
            if top == "tmp" and name in ("stdout", "stderr"):
                setattr(outcome, name, file.read(job.walls.output).decode(errors="replace"))
                outcome.stopped = "output" if member.size > job.walls.output else outcome.stopped
            elif (room := room - member.size) < 0 or len(outcome.files) >= MAX_FILES:
                outcome.stopped, outcome.files = outcome.stopped or "disk", {}
                return
            elif scratch.is_portable(name):
                outcome.files[name] = file.read()
