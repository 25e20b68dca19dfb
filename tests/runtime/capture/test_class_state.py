"""A captured block follows the class attributes that change between steps."""

import enum

import pytest

from tests.runtime.capture.support import assert_captured, assert_matches, step
from tests.runtime.paths import Around, around


class Phase(enum.Enum):
    WARM_UP = 1
    STEADY = 2


class Settings:
    value = None

    @classmethod
    def read(cls):
        return cls.value


class Inherited(Settings):
    pass


# How each value is reached, what it is at first and later, and the factor that it gives.
CASES = {
    "float": (1.0, 3.0, lambda _: Settings.value),
    "integer": (1, 3, lambda _: Settings.value),
    "flag": (False, True, lambda _: 3 if Settings.value else 1),
    "none": (None, 3.0, lambda _: 1 if Settings.value is None else 3),
    "string": ("a", "b", lambda _: 3 if Settings.value == "b" else 1),
    "tuple": ((1.0, 1.0), (1.0, 3.0), lambda _: Settings.value[1]),
    "enum": (Phase.WARM_UP, Phase.STEADY, lambda _: 3 if Settings.value is Phase.STEADY else 1),
    "inherited": (1.0, 3.0, lambda _: Inherited.value),
    "class method": (1.0, 3.0, lambda _: Settings.read()),
    "instance": (1.0, 3.0, lambda block: block.value),
    "type": (1.0, 3.0, lambda block: type(block).value),
    "__class__": (1.0, 3.0, lambda block: block.__class__.value),
}


@pytest.mark.parametrize("name", CASES)
def test_a_changed_class_attribute_is_read_again(name, monkeypatch):
    *values, factor = CASES[name]

    def train(module):
        for value in values:
            for owner in (Settings, Around):
                monkeypatch.setattr(owner, "value", value, raising=False)
            step(module)

    assert_matches(model := around(lambda block, hidden, x: hidden * factor(block)), train)
    assert_captured(model)
