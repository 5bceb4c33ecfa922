"""Fixtures for the tests of core and of every plugin."""

import os
import tempfile
from pathlib import Path

import pytest

SHARED = Path(__file__).resolve().parent.parent / "shared"

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def pytest_configure(config):
    # Tests must neither read nor fill the user's own cache.
    folder = tempfile.TemporaryDirectory(prefix="armlite-tests-")
    config.add_cleanup(folder.cleanup)
    os.environ["ARMLITE_CACHE_DIR"] = folder.name


@pytest.fixture(scope="session")
def missing():
    """Call with a reason when a tool or model is absent: users get a skip, CI a failure."""
    return pytest.fail if os.environ.get("CI") else pytest.skip


@pytest.fixture(scope="session")
def models(missing):
    """The folder of public models, which is kept beside the checkout."""
    if not (SHARED / "models").is_dir():
        missing("the public models are not in ../shared/models")
    return SHARED / "models"
