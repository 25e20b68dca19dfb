"""The ways to keep a value for backward other than as it is.

To add one, subclass `SaveMethod` in a file here, list it below, and have an option name it in `Options.save_methods`.
The planner, the checker, the dump, the emitted graphs and the wrappers need no change.
"""

from __future__ import annotations

from recut.save_methods.base import SaveMethod
from recut.save_methods.mxfp8 import Mxfp8

SAVE_METHODS: dict[str, SaveMethod] = {method.name: method for method in (Mxfp8(),)}
