"""What an operator is: its cost, its scratch memory, and which of its results are random, routes, transport or effects.

Graphs and wrappers both ask here. Answers come from an operator's schema, tags and registered FLOP formula, from the
exact names in `aten.py`, in `attention.py` and in `recut.integrations`, and from `recut.declare_op`.
"""

from recut.ops.call import OpCall as OpCall
from recut.ops.call import is_discrete as is_discrete
from recut.ops.call import tensors_in as tensors_in
from recut.ops.cost import device_name as device_name
from recut.ops.cost import flop_factors as flop_factors
from recut.ops.cost import kernel_of as kernel_of
from recut.ops.custom import accumulate as accumulate
from recut.ops.custom import copies as copies
from recut.ops.custom import offload as offload
from recut.ops.custom import release as release
from recut.ops.custom import replay_check as replay_check
from recut.ops.custom import rng_state as rng_state
from recut.ops.declared import ResultKind as ResultKind
from recut.ops.declared import cached_until_declared as cached_until_declared
from recut.ops.declared import declarations_key as declarations_key
from recut.ops.facts import OpFacts as OpFacts
from recut.ops.facts import RngUse as RngUse
from recut.ops.facts import facts_of as facts_of
from recut.ops.facts import transport_of as transport_of
from recut.ops.results import SMALL_BYTES as SMALL_BYTES
from recut.ops.results import computes_into as computes_into
from recut.ops.results import draws as draws
from recut.ops.results import results_of as results_of
from recut.ops.schema import WAIT as WAIT
from recut.ops.schema import is_built_in as is_built_in
from recut.ops.schema import is_view as is_view
from recut.ops.schema import name_of as name_of
from recut.ops.scratch import derivative_scratch_bytes as derivative_scratch_bytes
from recut.ops.scratch import scratch_bytes as scratch_bytes
from recut.ops.transport import TransportKind as TransportKind
