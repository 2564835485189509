"""Finds the outside programs that some tests need."""

import os
import shutil

import pytest


def require_program(*names):
    """The path of the first of `names` that is installed. Skips without one, but fails in CI."""
    for name in names:
        if path := shutil.which(name):
            return path
    reason = f"{names[0]} is not installed"
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)
