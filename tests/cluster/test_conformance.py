"""The engine's own tests, run again on a cluster. CLUSTER_SUITES names other modules of tests to run here."""

import os
from importlib import import_module

import pytest

SUITES = os.environ.get("CLUSTER_SUITES", "effects reviews budgets workflows delegation").split()
# It counts tasks that overlap within 10 ms, which is less than a round of commits can take here.
EMBEDDED_ONLY = {"test_a_mapped_step_keeps_its_order_and_its_bound"}
pytestmark = pytest.mark.usefixtures("cluster")

for suite in SUITES:
    for name, value in vars(import_module(f"test_{suite}")).items():
        if name.startswith("test_") and name not in EMBEDDED_ONLY:
            globals()[f"test_{suite}__{name.removeprefix('test_')}"] = value
        elif type(value) is type(pytest.fixture(lambda: None)):
            globals()[name] = value
