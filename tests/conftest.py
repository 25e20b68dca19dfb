import logging
import os

os.environ.setdefault("OMP_NUM_THREADS", "1")

import pytest
import torch

logging.getLogger("torch.__trace").disabled = True  # or pytest captures thousands of empty records


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()
    torch.manual_seed(0)
    yield
    torch.compiler.reset()
