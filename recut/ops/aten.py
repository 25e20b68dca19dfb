"""PyTorch's own operators, by exact name, where a schema or a tag does not tell what recut needs to know."""

from __future__ import annotations

from recut.ops.schema import names

# The collectives of these take a process group.
GROUP_NAMESPACES = ("c10d", "_c10d_functional", "_c10d_functional_autograd", "_dtensor")
COLLECTIVE_NAMESPACES = (*GROUP_NAMESPACES, "c10d_functional", "symm_mem", "cplib")
# These mark time, streams or memory pools. They compute nothing, and write no tensor's values.
BOOKKEEPING_NAMESPACES = ("profiler", "streams", "prim", "fsdp", "mempool")
BOOKKEEPING = names("aten", "record_stream") | names("_c10d_functional", "_wrap_tensor_autograd")

# Matmuls with the position of the right-hand matrix among their tensors, from which recut counts their FLOPs. PyTorch's
# formulas assert on sizes, which a size that depends on data cannot answer.
RIGHT_OPERAND = dict.fromkeys(names("aten", "mm bmm addmm baddbmm"), -1)
RIGHT_OPERAND |= dict.fromkeys(names("aten", "_scaled_mm _scaled_mm_v2 _int_mm"), 1)
# The others use the formula in PyTorch's FLOP registry. With none, they count as one FLOP for each result element.
MATMULS = names("aten", "addbmm mv addmv dot convolution convolution_backward").union(RIGHT_OPERAND)
ADDING_MATMULS = names("aten", "addmm baddbmm addbmm addmv")
GROUPED_MATMULS = names("aten", "_grouped_mm _scaled_grouped_mm _scaled_grouped_mm_v2")

ASSERTIONS = names(
    "aten", "_assert_async _assert_scalar _assert_tensor_metadata _functional_assert_async _functional_assert_scalar"
)
SIZE_CONSTRAINTS = names(
    "aten",
    "sym_constrain_range sym_constrain_range_for_size _functional_sym_constrain_range "
    "_functional_sym_constrain_range_for_size",
)
EFFECTS = names("aten", "_print") | names("higher_order", "with_effects print")
# These draw, or set the generator for an operator that does, and can carry no tag that says so.
UNTAGGED_DRAWS = names("higher_order", "run_and_save_rng_state run_with_rng_state graphsafe_run_with_rng_state")

# A tie may fall either way in these, whatever the type of their input.
SORTS = names("aten", "sort topk kthvalue")
ORDERINGS = SORTS | names("aten", "argsort argmax argmin")
HOST_READS = names("aten", "_local_scalar_dense equal")
# Their integer results are a workspace, or say where a maximum lay. The float results are continuous where those flip.
INCIDENTAL_INTEGERS = names(
    "aten",
    "max_pool1d_with_indices max_pool2d_with_indices max_pool3d_with_indices adaptive_max_pool1d adaptive_max_pool2d "
    "adaptive_max_pool3d fractional_max_pool2d fractional_max_pool3d _embedding_bag _embedding_bag_forward_only "
    "cudnn_batch_norm _batch_norm_with_update _batch_norm_with_update_functional _batch_norm_no_update",
) | names("prims", "_low_memory_max_pool_with_offsets")

# Under a dispatch mode, `svdvals` and `eigvalsh` have these compute vectors too, which moves the values' last bits.
MODE_DEPENDENT = names("aten", "_linalg_svd _linalg_eigh")

# These leave their result uninitialised, for another kernel to fill.
ALLOCATIONS = names("aten", "empty empty_like empty_permuted empty_strided new_empty new_empty_strided") | names(
    "prims", "empty empty_permuted empty_strided"
)
FILLS = names("aten", "full zeros ones full_like zeros_like ones_like new_full new_zeros new_ones")
# These write every element of their target, and read none.
OVERWRITES = names("aten", "copy_ fill_ zero_ bernoulli_ normal_ uniform_ exponential_ random_")
# These are pointwise, but an element of an input need not reach the result.
MASKS = names("aten", "where masked_fill masked_fill_ nan_to_num nan_to_num_")
# These are not pointwise, but every element does.
READING_ALL = names("aten", "_to_copy cat sum mean _softmax _log_softmax native_layer_norm _fused_rms_norm")

# On contiguous tensors, these write their result and allocate nothing else of its size.
NO_SCRATCH = names(
    "aten",
    "_to_copy copy_ clone cat stack index index_select gather embedding _softmax _log_softmax _softmax_backward_data "
    "_log_softmax_backward_data nll_loss_forward nll_loss_backward gelu gelu_backward silu_backward slice_backward "
    "select_backward embedding_dense_backward constant_pad_nd fill_ zero_ native_layer_norm native_layer_norm_backward",
)

# These read only their argument's shape, dtype and device.
SHAPED_LIKE = names(
    "aten",
    "empty_like full_like ones_like zeros_like rand_like randn_like randint_like new_empty new_empty_strided new_full "
    "new_ones new_zeros",
)

# Inductor computes these inside their readers, as it does every operator that is tagged pointwise.
FUSED = names(
    "aten",
    "_to_copy clone copy full full_like scalar_tensor index _unsafe_index index_select gather embedding cat repeat "
    "constant_pad_nd slice_scatter select_scatter where _unsafe_masked_index rev flip lift_fresh_copy",
) | names("prims", "convert_element_type iota fma rev inductor_lookup_seed inductor_random inductor_randint")
REDUCTIONS = names("aten", "sum mean amax amin max min argmax argmin any prod var var_mean") | names(
    "prims", "sum var prepare_softmax_online"
)
# Inductor generates these, and always writes their results.
REALIZED = REDUCTIONS | names(
    "aten", "index_put _unsafe_index_put _unsafe_masked_index_put_accumulate scatter empty empty_strided"
)
CONCATENATIONS = names("aten", "cat constant_pad_nd")  # on a GPU it often writes these
SCANS = names("aten", "cumsum")  # on a GPU it generates these as well
# Inductor derives these from a seed. On a GPU it uses `rand4x` in a one-dimensional kernel and `rand` in any other,
# and the two differ for one seed. So the numbers depend on what the draw is fused with.
FUSION_DEPENDENT_DRAWS = names("prims", "inductor_random")

# Additions' worth for each element. Vectorised, the first take about eight, and Philox takes about thirty.
ELEMENT_COSTS = dict.fromkeys(names("aten", "exp exp2 log log1p tanh sigmoid erf sin cos silu gelu _softmax"), 8)
ELEMENT_COSTS |= dict.fromkeys(names("prims", "inductor_random inductor_randint"), 30)

# Higher-order operators that call one kernel, which writes to some of its arguments, and return copies of those.
FUNCTIONALIZED = names("higher_order", "auto_functionalized auto_functionalized_v2")
TRITON_KERNELS = names("higher_order", "triton_kernel_wrapper_functional triton_kernel_wrapper_mutation")
