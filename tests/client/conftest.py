"""One broker for each test module, and names on it that no other test uses."""

import itertools

import pytest

from tailrace_broker.testing import running_broker
from tests.support.proxy import Proxy

_numbers = itertools.count()


@pytest.fixture(scope="module")
def broker():
    with running_broker(max_batch_bytes="2MiB") as broker:
        yield broker


@pytest.fixture
def proxy(broker):
    with Proxy(broker.address) as proxy:
        yield proxy


@pytest.fixture
def topic():
    return f"topic-{next(_numbers)}"


@pytest.fixture
def group():
    return f"group-{next(_numbers)}"
