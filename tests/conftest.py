import os

import pytest
from hypothesis import settings

from blepos.storage.model_file import read_model
from tests.support import DEMO_MODEL

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ["PYTHONWARNINGS"] = ",".join(
    rf"error::{category}:/(blepos|firmware_protocol|tools)\b/"
    for category in ("DeprecationWarning", "PendingDeprecationWarning", "FutureWarning")
)
os.nice(19)  # the web UI trains at this priority, and tests at a higher one would starve it

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """Run tests that wait in real time first, so that the others can use the CPU meanwhile."""
    items.sort(key=lambda item: not {"harness", "rig_harness", "browser"} & {*item.fixturenames})


@pytest.fixture(scope="session")
def demo_model():
    return read_model(DEMO_MODEL)
