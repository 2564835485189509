"""The blocking and asyncio clients offer what the Trio client does."""

import inspect

import pytest

import tailrace
from tailrace import aio, sync


def arguments(function):
    return {name: p.default for name, p in inspect.signature(function).parameters.items()}


def public(cls):
    return {name for name in dir(cls) if not name.startswith("_")}


def test_connect_is_the_same_in_every_style():
    assert arguments(tailrace.connect) == arguments(sync.connect) == arguments(aio.connect)


@pytest.mark.parametrize("name", ["Client", "Producer", "Consumer", "Delivery", "BatchDelivery"])
def test_a_blocking_class_has_every_method_with_the_same_arguments(name):
    original, shell = getattr(tailrace, name), getattr(sync, name)
    assert public(original) - {"aclose"} == public(shell) - {"close", "poll"}
    for method in public(original) - {"aclose", "producer", "consumer"}:
        if callable(getattr(original, method)):
            assert arguments(getattr(original, method)) == arguments(getattr(shell, method))


@pytest.mark.parametrize(
    ("method", "typed"),
    [("producer", sync._ProducerArguments), ("consumer", sync._ConsumerArguments)],
)
def test_type_checkers_know_every_argument_of_the_blocking_client(method, typed):
    named = set(arguments(getattr(sync.Client, method))) - {"options"}
    assert named | set(typed.__annotations__) == set(arguments(getattr(tailrace.Client, method)))
