"""The ways to keep a value for backward other than as it is.

To add one, subclass `SaveMethod` in a file here, and list it below. `save_format` then names it if it is lossy. Any
other needs an option of its own, which `Options.save_methods` reads and `Options.without_save_methods` clears.
"""

from __future__ import annotations

from recut.save_methods.base import SaveMethod
from recut.save_methods.mxfp8 import Mxfp8
from recut.save_methods.offload import Offload

SAVE_METHODS: dict[str, SaveMethod] = {method.name: method for method in (Mxfp8(), Offload())}
