"""Private servers on loopback, started from the installed programs, and a proxy that can cut a client off."""

import asyncio
import json
import os
import select
import shlex
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
import time
from contextlib import suppress
from itertools import count
from pathlib import Path
from urllib.parse import urlencode
from urllib.request import urlopen

import pytest

PASSWORD = "s3cret-word"


def missing(reason):
    """A missing program skips a test, except in CI."""
    (pytest.fail if os.environ.get("PROGRAMS_REQUIRED") else pytest.skip)(reason)


def program(name, *folders):
    path = os.pathsep.join([*map(str, filter(None, folders)), os.environ["PATH"]])
    if not (found := shutil.which(name, path=path)):
        missing(f"{name} is not installed")
    return found


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Server:
    """Each has a plain port and one with TLS, under a certificate for 127.0.0.1 that is its own authority."""

    stop_signal = signal.SIGTERM

    def __init__(self):
        self.find()
        self.folder = Path(tempfile.mkdtemp(prefix="catherd-"))
        self.port, self.tls_port, self.process = free_port(), free_port(), None
        self.cert, self.key, self.log = self.folder / "cert.pem", self.folder / "key.pem", self.folder / "log"
        request = shlex.split(
            "req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
        )
        subprocess.run(
            [program("openssl"), *request, "-keyout", self.key, "-out", self.cert], check=True, capture_output=True
        )

    def __enter__(self):
        try:
            self.prepare()
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.folder)

    def prepare(self):
        pass

    def launch(self, *command, **options):
        with self.log.open("ab") as log:
            return subprocess.Popen(
                list(map(str, command)), stdin=subprocess.DEVNULL, stdout=log, stderr=log, cwd=self.folder, start_new_session=True, **options
            )  # fmt: skip

    def start(self):
        self.process, give_up = self.run(), time.monotonic() + 180
        while not self.is_ready():
            assert self.process.poll() is None and time.monotonic() < give_up, self.log.read_text()[-3000:]
            time.sleep(0.1)

    def is_ready(self):
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.port), 1):
            return True
        return False

    def stop(self):
        """Without warning, as a crash would."""
        if self.process and self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()


class Postgres(Server):
    def __init__(self, *settings):
        self.settings, self._names = settings, count()
        super().__init__()

    def find(self):
        self.bin = Path(program("initdb", *sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True))).parent
        self.user = {"user": "postgres"} if os.geteuid() == 0 else {}  # it refuses to run as root

    def prepare(self):
        (self.folder / "password").write_text(PASSWORD)
        for path in (self.folder, *self.folder.iterdir()) if self.user else ():
            shutil.chown(path, "postgres")
        options = shlex.split("-D data -U catherd -A password --pwfile password -E UTF8 --locale C --no-sync")
        # A collation that does not sort by bytes, as most databases have.
        icu = ["--locale-provider", "icu", "--icu-locale", "en-US"]
        assert self.launch(self.bin / "initdb", *options, *icu, **self.user).wait() == 0, self.log.read_text()

    def run(self):
        settings = [f"port={self.port}", "listen_addresses=127.0.0.1", "unix_socket_directories=", "ssl=on"]
        settings += [f"ssl_cert_file={self.cert}", f"ssl_key_file={self.key}", *self.settings]
        return self.launch(self.bin / "postgres", "-D", "data", *(f"--{each}" for each in settings), **self.user)

    def is_ready(self):
        probe = [self.bin / "pg_isready", "-q", "-h", "127.0.0.1", "-p", str(self.port)]
        return subprocess.run(probe, check=False).returncode == 0

    def stop(self):
        if self.process and self.process.poll() is None:
            self.process.send_signal(signal.SIGQUIT)  # no checkpoint, so the next start is a recovery
            self.process.wait()

    def url(self, name="postgres", options="sslmode=disable"):
        return f"postgresql://catherd:{PASSWORD}@127.0.0.1:{self.port}/{name}?{options}"

    def database(self):
        """The URL of a new, empty one."""
        sql(self.url(), f"CREATE DATABASE {(name := f'team{next(self._names)}')}")
        return self.url(name)


def sql(url, statement):
    import asyncpg

    from catherd.spec.threads import block

    async def ask():
        connection = await asyncpg.connect(url)
        try:
            return [tuple(row) for row in await connection.fetch(statement)]
        finally:
            await connection.close()

    return block(ask())


class Rabbit(Server):
    """Gives up on a delivery that is not acknowledged within `ACK_TIMEOUT` seconds."""

    ACK_TIMEOUT = 3

    def __init__(self, prefix=None, ack_timeout=ACK_TIMEOUT):
        self.bin, self.epmd, self.ack_timeout = prefix and Path(prefix, "bin"), None, ack_timeout
        super().__init__()

    def find(self):
        # Debian's wrapper on the PATH would use the system's own node.
        self.server = program("rabbitmq-server", self.bin, "/usr/lib/rabbitmq/bin")

    def prepare(self):
        (self.folder / "plugins").write_text("[].")
        (self.folder / "rabbitmq.conf").write_text(
            f"listeners.tcp.1 = 127.0.0.1:{self.port}\nlisteners.ssl.1 = 127.0.0.1:{self.tls_port}\n"
            f"ssl_options.certfile = {self.cert}\nssl_options.keyfile = {self.key}\nssl_options.verify = verify_none\n"
            f"default_user = catherd\ndefault_pass = {PASSWORD}\nconsumer_timeout = {self.ack_timeout * 1000}\n"
        )
        (self.folder / "advanced.config").write_text("[{rabbit, [{channel_tick_interval, 500}]}].")
        self.env = {
            "PATH": os.pathsep.join(map(str, filter(None, [self.bin, os.environ["PATH"]]))),
            "HOME": str(self.folder),
            "LANG": "C.UTF-8",
            "ERL_EPMD_ADDRESS": "127.0.0.1",
            "ERL_EPMD_PORT": str(free_port()),
            "RABBITMQ_NODENAME": f"catherd{self.port}@localhost",
            "RABBITMQ_DIST_PORT": str(free_port()),
            "RABBITMQ_CONF_ENV_FILE": str(self.folder / "none"),
            "RABBITMQ_CONFIG_FILE": str(self.folder / "rabbitmq.conf"),
            "RABBITMQ_ADVANCED_CONFIG_FILE": str(self.folder / "advanced.config"),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(self.folder / "plugins"),
            "RABBITMQ_MNESIA_BASE": str(self.folder / "data"),
            "RABBITMQ_LOG_BASE": str(self.folder / "logs"),
            "RABBITMQ_LOGS": "-",
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": "+S 1 +sbwt none +sbwtdcpu none +sbwtdio none -kernel inet_dist_use_interface {127,0,0,1}",
        }
        self.epmd = self.launch(program("epmd", self.bin), env=self.env)

    def run(self):
        return self.launch(self.server, env=self.env)

    def __exit__(self, *_):
        super().__exit__()
        if self.epmd:
            self.epmd.kill()
            self.epmd.wait()

    def url(self):
        return f"amqp://catherd:{PASSWORD}@127.0.0.1:{self.port}/"

    def ask(self, question):
        """Give `question` a channel, and return its answer."""
        import aio_pika

        from catherd.spec.threads import block

        async def ask():
            async with asyncio.timeout(60), await aio_pika.connect(self.url()) as connection:
                return await question(await connection.channel(), connection)

        return block(ask())

    def purge(self, queue):
        async def purge(channel, _):
            return (await (await channel.get_queue(queue)).purge()).message_count

        return self.ask(purge)


class Redis(Server):
    def find(self):
        self.server = program("redis-server")

    def run(self):
        tls = ["--tls-port", self.tls_port, "--tls-cert-file", self.cert, "--tls-key-file", self.key]
        plain = ["--bind", "127.0.0.1", "--port", self.port, "--save", "", "--requirepass", PASSWORD]
        return self.launch(self.server, *plain, *tls, "--tls-auth-clients", "no")

    def url(self):
        return f"redis://:{PASSWORD}@127.0.0.1:{self.port}"


class Vault(Server):
    def find(self):
        self.server = program("vault")

    def run(self):
        self.env = {"HOME": str(self.folder), "PATH": os.environ["PATH"], "VAULT_TOKEN": PASSWORD}
        self.env |= {"VAULT_ADDR": f"https://127.0.0.1:{self.port}", "VAULT_CACERT": str(self.folder / "vault-ca.pem")}
        options = [f"-dev-root-token-id={PASSWORD}", f"-dev-listen-address=127.0.0.1:{self.port}"]
        return self.launch(
            self.server, "server", "-dev-tls", f"-dev-tls-cert-dir={self.folder}", *options, env=self.env
        )

    def is_ready(self):
        return "Development mode should NOT" in self.log.read_text()

    def put(self, path, **values):
        pairs = [f"{name}={value}" for name, value in values.items()]
        subprocess.run([self.server, "kv", "put", path, *pairs], env=self.env, check=True, capture_output=True)


class Proxy:
    """Stands between a client and a server. While it is cut, nothing passes and nothing is closed."""

    def __init__(self, server):
        self._target, self._listener = server.port, socket.create_server(("127.0.0.1", 0))
        self.port, self._open = self._listener.getsockname()[1], threading.Event()
        self.lose = None  # once: pass on the request that holds these bytes, and drop the connection before its reply
        self.mend()
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.mend()
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def to(self, url):
        return url.replace(f":{self._target}", f":{self.port}")

    def cut(self):
        self._open.clear()

    def mend(self):
        self._open.set()

    def _accept(self):
        with suppress(OSError):
            while True:
                threading.Thread(target=self._relay, args=(self._listener.accept()[0],), daemon=True).start()

    def _relay(self, client):
        self._open.wait()
        with suppress(OSError), client, socket.create_connection(("127.0.0.1", self._target)) as server:
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while True:
                for source in select.select([client, server], [], [])[0]:
                    self._open.wait()
                    if not (data := source.recv(65536)):
                        return
                    (server if source is client else client).sendall(data)
                    if source is client and self.lose and self.lose in data:
                        self.lose = None
                        server.recv(65536)
                        return


class LlamaServer(Server):
    def __init__(self, weights):
        self.weights = weights
        super().__init__()

    def find(self):
        self.program = program("llama-server")

    def run(self):
        return self.launch(self.program, "-m", self.weights, "--port", self.port, "-c", 4096, "--offline")

    def is_ready(self):
        with suppress(OSError):
            return urlopen(f"http://127.0.0.1:{self.port}/health", timeout=1).status == 200


class Ollama(Server):
    def find(self):
        self.program = program("ollama")

    def prepare(self):
        self.env = {"HOME": str(self.folder), "OLLAMA_HOST": f"127.0.0.1:{self.port}", "OLLAMA_NO_CLOUD": "1"}

    def run(self):
        return self.launch(self.program, "serve", env=self.env)

    def create(self, name, modelfile):
        (self.folder / "Modelfile").write_text(modelfile)
        assert self.launch(self.program, "create", name, env=self.env).wait() == 0, self.log.read_text()[-3000:]


class Mailpit(Server):
    def find(self):
        self.program = program("mailpit")

    def run(self):
        self.web = free_port()
        listen = ["--smtp", f"127.0.0.1:{self.port}", "--listen", f"127.0.0.1:{self.web}"]
        return self.launch(self.program, *listen, "--disable-version-check", "--smtp-disable-rdns")

    def is_ready(self):
        with suppress(OSError):
            return super().is_ready() and self.messages() == []

    def messages(self):
        def get(path):
            return json.load(urlopen(f"http://127.0.0.1:{self.web}/api/v1/{path}", timeout=5))

        return [get(f"message/{each['ID']}") for each in get("messages")["messages"]]


class Prometheus(Server):
    def __init__(self, config):
        self.config = config
        super().__init__()

    def find(self):
        self.program = program("prometheus")

    def run(self):
        (self.folder / "config.yml").write_text(json.dumps(self.config))
        listen = f"--web.listen-address=127.0.0.1:{self.port}"
        return self.launch(self.program, "--config.file=config.yml", "--storage.tsdb.path=data", listen)

    def is_ready(self):
        with suppress(OSError):
            return urlopen(f"http://127.0.0.1:{self.port}/-/ready", timeout=1).status == 200

    def query(self, text):
        return json.load(urlopen(f"http://127.0.0.1:{self.port}/api/v1/query?{urlencode({'query': text})}"))["data"][
            "result"
        ]
