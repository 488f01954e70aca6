import os
from contextlib import contextmanager

import cluster_servers as servers
import pytest


@contextmanager
def needed():
    """A missing program or library skips a test, except in CI."""
    try:
        yield
    except (servers.Missing, ModuleNotFoundError) as error:
        (pytest.fail if os.environ.get("CLUSTER_TESTS_REQUIRED") else pytest.skip)(str(error))


@pytest.fixture
def program():
    def find(name):
        with needed():
            return servers.program(name)

    return find


@pytest.fixture(scope="package")
def postgres():
    with needed():
        import asyncpg  # noqa: F401

        server = servers.Postgres("fsync=off")
    with server:
        yield server


@pytest.fixture(scope="package")
def rabbit():
    with needed():
        server = servers.Rabbit()
    with server:
        yield server


@pytest.fixture(scope="package")
def rabbit4():
    with needed():
        if not (prefix := os.environ.get("RABBITMQ_4_PREFIX")):
            raise servers.Missing("RABBITMQ_4_PREFIX does not name an installation of RabbitMQ 4")
        server = servers.Rabbit(prefix)
    with server:
        yield server


@pytest.fixture(scope="package")
def redis():
    with needed():
        server = servers.Redis()
    with server:
        yield server


@pytest.fixture
def vault():
    with needed():
        server = servers.Vault()
    with server:
        yield server


@pytest.fixture
def store(own_folder, postgres, monkeypatch):
    monkeypatch.setenv("CATHERD_STORE", url := postgres.database())
    yield url
    servers.sql(postgres.url(), f"DROP DATABASE {url.rpartition('/')[2].partition('?')[0]} WITH (FORCE)")


@pytest.fixture
def cluster(store, rabbit, redis, monkeypatch):
    monkeypatch.setenv("CATHERD_BROKER", rabbit.url())
    monkeypatch.setenv("CATHERD_REDIS", redis.url())
    return store
