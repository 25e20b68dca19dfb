"""These tests run on a GPU if there is one, and otherwise on the rig. They need a process of their own."""

import pytest

from tests import rig

if not rig.why_unavailable():
    rig.install()


@pytest.fixture(autouse=True)
def cuda():
    if reason := rig.why_unavailable():
        pytest.skip(reason)
