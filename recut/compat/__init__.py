"""Every private PyTorch name that recut uses. A PyTorch release can break this package and no other."""

from recut.compat import releases as releases  # first, so that its warning precedes any error from a new release

# isort: split
from torch._ops import HigherOrderOperator as HigherOrderOperator
from torch._ops import OpOverload as OpOverload
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only
from torch.utils.flop_counter import flop_registry as flop_registry

from recut.compat.autograd import *
from recut.compat.compilers import *
from recut.compat.dynamo import *
from recut.compat.frames import *
from recut.compat.groups import *
from recut.compat.joint import *
from recut.compat.modes import *
from recut.compat.modules import *
from recut.compat.nodes import *
from recut.compat.operators import *
from recut.compat.pipelining import *
from recut.compat.storages import *
