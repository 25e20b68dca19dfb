"""A seeded slice of the generated heads and expert layers."""

from tests.generated.rewritten import check


def test_generated_heads_and_expert_layers_match_and_take_every_rewrite():
    taken = set().union(*map(check, range(16)))
    assert taken >= {"tile_loss", "tile_rows", "expert_gradient", "accumulate"}
