"""A seeded slice of the generated heads."""

from tests.generated.crossing import exercised
from tests.generated.heads import check, generate


def test_generated_heads_match_and_skip_rows():
    exercised.clear()
    for seed in range(4, 20):
        check(generate(seed))
    assert exercised >= {"tile_loss", "skip_rows"}
