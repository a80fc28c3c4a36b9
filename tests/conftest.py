import importlib
import os
import signal

import pytest

from nbxtune.devices.discovery import card_is_present
from nbxtune.devices.host import usable_cores
from tests.support import Project

# A shell starts its background jobs with Ctrl-C ignored, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

HAS_GPU = card_is_present()
if not HAS_GPU:
    # Triton reads this as it is imported.
    os.environ["TRITON_INTERPRET"] = "1"
    # For the tests that launch kernels themselves, as a worker does for a sweep.
    importlib.import_module("nbxtune.launch.interpreter").mend_loop_bounds()


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """On a card, one test's work would be noise in another's times."""
    return 1 if HAS_GPU else min(usable_cores(), 8)


def pytest_collection_modifyitems(items):
    for item in items:
        if "gpu" in item.keywords and not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture
def device():
    return "cuda" if HAS_GPU else "cpu"


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)
