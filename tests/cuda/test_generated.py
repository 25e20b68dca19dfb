"""A seeded slice of the generated cases, on CUDA tensors."""

import pytest

from tests.generated.cases import check, generate


@pytest.mark.parametrize("compiler", ["inductor", "none"])
@pytest.mark.parametrize("seed", [*range(8), 22, 92])  # two forwards fuse a draw differently; a frozen region draws
def test_a_generated_case(seed, compiler):
    assert check(generate(seed, compiler, "cuda")).startswith("matched")
