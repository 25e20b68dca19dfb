"""The private PyTorch modules and functions that recut uses. Operators' names are in `recut.ops` and the passes.

Import each name from the module that defines it.
"""

from recut.compat import releases as releases  # so that its warning precedes any error from a new release
