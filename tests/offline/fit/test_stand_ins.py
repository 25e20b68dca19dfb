"""A dry run leaves Dynamo knowing PyTorch's own functions, and not their stand-ins."""

import torch
from torch._dynamo import trace_rules

from recut.compat.faking import FakeCopies


def test_dynamo_traces_torch_tensor_afterwards():
    trace_rules.clear_lru_cache()  # as a new process group does
    with FakeCopies("cpu").mode.beneath_observers():
        trace_rules.get_torch_obj_rule_map()  # as the first trace does
    shifted = torch.compile(lambda x: x + torch.tensor([1.0, 2.0]), backend="eager", fullgraph=True)
    assert shifted(torch.ones(2)).tolist() == [2, 3]
