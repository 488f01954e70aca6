import os
import signal
import textwrap

import pytest
import servers
from hypothesis import settings
from providers import Provider
from support import ModelServer

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("quick")
# A shell starts a background job with interrupts ignored, which the commands under test would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith("CATHERD_") or name.endswith("_API_KEY")]:
        monkeypatch.delenv(name)


@pytest.fixture
def write(tmp_path):
    """Write files into the test's folder, and give the folder."""

    def write(files):
        for name, content in files.items():
            path = tmp_path / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content if isinstance(content, bytes) else textwrap.dedent(content).lstrip("\n").encode())
        return tmp_path

    return write


@pytest.fixture
def server(monkeypatch):
    with ModelServer() as running:
        monkeypatch.setenv("MODEL_URL", running.url)
        yield running


@pytest.fixture
async def provider():
    async with Provider() as running:
        yield running


@pytest.fixture
def mailpit():
    with servers.Mailpit() as running:
        yield running
