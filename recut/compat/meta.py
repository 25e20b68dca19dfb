"""The keys of `node.meta` that PyTorch's compilers write and read."""

FAKE_VALUE = "val"  # in a joint graph: the node's result, on fake tensors
EXAMPLE_VALUE = "example_value"  # the same, in a Dynamo graph
TENSOR_META = "tensor_meta"
UNBACKED_BINDINGS = "unbacked_bindings"  # the data-dependent sizes that a node defines
ORIGINAL_OP = "original_aten"  # the operator that was decomposed into this node and others
STACK_TRACE = "stack_trace"
MODULE_STACK = "nn_module_stack"
CUSTOM = "custom"  # a dict that survives from a Dynamo node to the joint nodes that it becomes
CHECKPOINT_POLICY = "recompute"
CHECKPOINT_ID = "ac_graph_id"
IS_BACKWARD = "autograd_backward"
MUTATION_REGION = "mutation_region_id"  # Inductor's patterns match only within one
