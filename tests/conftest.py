import logging
import os

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")  # or each process probes the compiler, in more processes

import pytest
import torch

logging.getLogger("torch.__trace").disabled = True  # or pytest captures thousands of empty records


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()
    torch.manual_seed(0)
    yield
    torch.compiler.reset()
