"""A set-up that does nothing says so, and `policy="modules"` names what the others cannot find."""

import copy
import warnings

import pytest
from torch import nn

import recut
from tests.backend.test_faults import batch
from tests.runtime.paths import assert_same
from tests.support import Count, Residual, Stack, compiled


class Bypasses(Stack):
    def forward(self, x):
        for block in self.blocks:
            x = Residual.forward(block, x)
        return x.square().mean()


@pytest.mark.parametrize("options", [{}, {"imbalance": 1.5}, {"in_flight": 2}], ids=str)
def test_no_policy_and_no_budget(options):
    with pytest.warns(UserWarning, match="no effect with no policy and no budget"):
        recut.apply(Stack(Residual), **options)


@pytest.mark.parametrize(
    ("options", "compiles"),
    [({"policy": "per_block"}, False), ({"policy": "per_block"}, True), ({"budget": "1GiB"}, False)],
    ids=str,
)
def test_blocks_that_are_never_called(options, compiles):
    model = recut.apply(Bypasses(Residual), **options)
    with pytest.warns(UserWarning, match="recut has no effect here"):
        (compiled(model) if compiles else model)(batch()).backward()


def test_a_dump_with_no_plan(tmp_path):
    with pytest.warns(UserWarning, match="writes no dump"):
        recut.apply(Stack(Residual), policy="per_block", dump=tmp_path)(batch())


def test_a_block_that_is_called_past_its_budget():
    model = recut.apply(Stack(Residual), budget="1GiB")
    with pytest.warns(recut.BudgetWarning, match="outside its model's forward"):
        model.blocks[0](batch())


@pytest.mark.parametrize("options", [{"policy": "none"}, {"policy": "per_block"}, {"budget": "1GiB"}], ids=str)
def test_a_set_up_that_works_is_silent(options):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        recut.apply(Stack(Residual), **options)(batch()).backward()


class Inner(Residual):
    pass


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.mixer, self.mlp = Residual(), Inner()

    def forward(self, x):
        return self.mlp(self.mixer(x))


@pytest.mark.parametrize("way", ["apply", "backend"])
@pytest.mark.parametrize(
    ("modules", "count"), [("*.mlp", 3), ([Inner], 3), (["Inner"], 3), (["blocks.1.m*"], 2), ([Inner, "*.mixer"], 6)]
)
def test_modules_are_named_by_glob_or_class(modules, count, way):
    model, options, tanhs = Stack(Layer), {"policy": "modules", "modules": modules}, []
    reference = copy.deepcopy(model)
    for call in (reference, recut.apply(model, **options) if way == "apply" else compiled(model, options)):
        loss = call(batch().requires_grad_())
        with Count() as counted:
            loss.backward()
        tanhs.append(counted.ops["tanh"])
    assert_same(model, reference)
    assert (len(recut.plans(model)[0].regions) if way == "backend" else tanhs[1] - tanhs[0]) == count


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"policy": "modules"}, "needs names"),
        ({"modules": ["*.mlp"]}, "only applies to its own policy"),
        ({"policy": "modules", "modules": ["*.mpl"]}, "mpl"),
        ({"policy": "modules", "modules": ["*.mlp", "*.mxer"]}, "mxer"),
        ({"policy": "modules", "modules": [3]}, "globs or module classes"),
    ],
)
def test_modules_that_cannot_be_found_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        recut.apply(Stack(Layer), **options)
