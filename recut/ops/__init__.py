"""What an operator is: its cost, its scratch memory, and which of its results are random, routes, transport or effects.

Graphs and wrappers both ask here. Answers come from an operator's schema, tags and registered FLOP formula, from the
exact names in `aten` and `libraries`, and from `recut.declare_op`.
"""

from recut.ops import own as own  # this and the next two define the operators under torch.ops.recut
from recut.ops import repeats as repeats
from recut.ops import rewind as rewind
from recut.ops.call import OpCall as OpCall
from recut.ops.call import is_discrete as is_discrete
from recut.ops.call import tensors_in as tensors_in
from recut.ops.cost import flop_factors as flop_factors
from recut.ops.cost import kernel_of as kernel_of
from recut.ops.declared import Result as Result
from recut.ops.declared import cached_until_declared as cached_until_declared
from recut.ops.declared import declarations_key as declarations_key
from recut.ops.facts import Draws as Draws
from recut.ops.facts import Facts as Facts
from recut.ops.facts import facts_of as facts_of
from recut.ops.facts import transport_of as transport_of
from recut.ops.libraries import Transport as Transport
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
