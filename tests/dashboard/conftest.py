"""One broker for a module's tests, each of which has a topic and a group of its own."""

import itertools

import pytest

import tailrace.sync
from tailrace_broker.testing import running_broker
from tests.support.dashboard import DashboardClient

_numbers = itertools.count()


@pytest.fixture(scope="module")
def broker():
    with running_broker(dashboard=True) as broker:
        yield broker


@pytest.fixture(scope="module")
def client(broker):
    with tailrace.sync.connect(broker.address) as client:
        yield client


@pytest.fixture(scope="module")
def web(broker):
    return DashboardClient(broker.dashboard_address)


@pytest.fixture
def name():
    return f"test-{next(_numbers)}"
