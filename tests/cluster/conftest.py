import os

import pytest
import servers
from fleet import FILES, Fleet


@pytest.fixture(scope="package")
def postgres():
    with servers.Postgres("fsync=off") as server:
        yield server


@pytest.fixture(scope="package")
def rabbit():
    with servers.Rabbit() as server:
        yield server


@pytest.fixture(scope="package")
def rabbit4():
    prefix = os.environ.get("RABBITMQ_4_PREFIX") or servers.missing("RABBITMQ_4_PREFIX does not name a RabbitMQ 4")
    with servers.Rabbit(prefix) as server:
        yield server


@pytest.fixture(scope="package")
def redis():
    with servers.Redis() as server:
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


@pytest.fixture
def fleet(cluster, write):
    write(FILES)
    with Fleet() as workers:
        yield workers
