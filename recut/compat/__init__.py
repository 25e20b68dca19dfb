"""Every private PyTorch name that recut uses, strings included. A PyTorch release can break only this package.

Import each name from the module that defines it.
"""

from recut.compat import releases as releases  # so that its warning precedes any error from a new release
