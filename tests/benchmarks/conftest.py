"""Keeps the benchmark's housekeeping between turns out of its tests."""

import gc
import os

import pytest


@pytest.fixture
def no_housekeeping(monkeypatch):
    """A real sync would wait for every other test's files."""
    monkeypatch.setattr(os, "sync", lambda: None)
    monkeypatch.setattr(gc, "collect", lambda: 0)
