"""What a rehearsal's times are: the wall clock's for users, and counts of operations in the other tests."""

import pytest

from tests.startup.counted_time import WALL_CLOCK
from tests.support import axpy

pytestmark = pytest.mark.triton


@pytest.fixture
def sweep(project):
    """Sweeps two configs, where the one that takes fewer operations stalls for 0.1 s in each call."""
    project.write(
        "stalling.py",
        """
        import time, sound

        def run(x, y, config):
            time.sleep(0.1 if config["BLOCK"] == 128 else 0)
            return sound.axpy_by_config(x, y, config)
        """,
    )
    campaign = project.campaign(k=axpy(kernel=None, call="stalling.py:run"))
    return lambda: project.invoke("sweep", campaign, "--device", "cpu")


def test_a_rehearsal_times_the_whole_call(project, sweep):
    project.environment[WALL_CLOCK] = "1"
    assert min(sweep().candidates()[128]["samples_us"]) >= 1e5


def test_a_stall_changes_no_winner_in_the_tests(sweep):
    assert sweep().verdicts() == {64: "beaten", 128: "won"}
