"""What the tests of deferred logits share."""

import copy

import recut
from tests.passes.rewrites.heads import Language, batch, cross_entropy
from tests.support import Count, worst_error


def set_up(model, **options):
    """`recut.apply`, by default for the lowest peak. Its blocks keep their wrappers, which need no tracing."""
    return recut.apply(model, **{"capture": False, **(options or {"budget": "min"})})


def scaled_step(model):
    (3 * model(*batch())).backward()


def assert_matches(model, train=scaled_step, tolerance=1e-5, **options):
    """Returns how many loops the last step ran."""
    reference = copy.deepcopy(model)
    set_up(model, **options)
    for _ in range(2):
        for one in (reference, model):
            one.zero_grad()
            with Count() as count:
                train(one)
        assert worst_error(model, reference) <= tolerance
    return count.ops["tiled"]


def squared_partition(x):
    return x.logsumexp(-1).square().mean()


def returning_scaled(logits, labels):
    scaled = logits.tanh() * 3
    return cross_entropy(scaled, labels) + squared_partition(logits), logits, scaled


class Ending(Language):
    """`loss(model, hidden, labels)` is the head and all that follows it."""

    def forward(self, tokens, labels):
        hidden = self.embed(tokens)
        for block in self.blocks:
            hidden = block(hidden)
        return self.loss(self, hidden.flatten(0, 1), labels.flatten())
