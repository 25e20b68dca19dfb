"""A seeded slice of the generated heads and expert layers."""

from tests.generated import spans
from tests.generated.crossing import exercised
from tests.generated.rewritten import check, generate


def test_generated_heads_and_expert_layers_match_and_take_every_rewrite():
    exercised.clear()
    for seed in range(16):
        check(generate(seed))
    assert exercised >= {"tile_loss", "tile_rows", "expert_gradient", "accumulate"}


def test_generated_spans_match_and_are_tiled_both_ways():
    exercised.clear()
    for seed in range(8):
        spans.check(spans.generate(seed))
    assert exercised >= {"tile_rows", "tile_attention"}
