import pytest

from recut.ir.sizes import MAX_LENGTH, evaluate, product

SYMBOLS = {"s0": 6, "u1": 4}


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        (7, 7),
        ("512*(s0+u1)", 5120),
        ("s0/u1", 2),
        ("s0/u1*2", 3),
        ("s0//u1 + s0%u1", 3),
        ("(1/3)*s0", 2),
        ("(2*4611686018427387904+2)/2", 2**62 + 1),  # a float would lose the 1
        ("max(s0,u1,5)-min(s0,u1)", 2),
        ("floor(s0/u1)+ceil(s0/u1)", 3),
        ("-u1+s0", 2),
        ("u1-s0", 0),
        ("+".join(["u1"] * 2048), 8192),  # a term for each of 2,048 ranks
    ],
    ids=lambda size: str(size)[:24],
)
def test_arithmetic_is_exact_and_rounds_up_once(size, expected):
    assert evaluate(size, SYMBOLS) == expected


def test_a_product_is_a_number_where_it_can_be():
    assert (product(), product(2, 3), product(0, "s0")) == (1, 6, 0)
    assert evaluate(product(2, "s0+u1", "s0-u1"), SYMBOLS) == 40


@pytest.mark.parametrize(
    "size",
    [
        *("", " ", "s0 +", "s0 u1", "1.5", "1e9", "0x10", "True", "None", "s0**2", "s0<<9", "s0.real", "[s0]", "'4'"),
        *("s0 if u1 else 1", "not s0", "abs(s0)", "max()", "max(*s0)", "ceil(s0,u1)", "(s0,u1)", "s0\n", "4\0", "٤"),
        *("__import__('os').getpid()", "eval(s0)", "exit()", "lambda: 1", "max(s for s in s0)", "s0 # note"),
    ],
)
def test_anything_else_is_refused_and_never_run(size):
    with pytest.raises(ValueError, match="is not whole numbers and symbols"):
        evaluate(size, SYMBOLS)


@pytest.mark.parametrize(
    ("size", "cause"),
    [
        ("s9", "unknown symbol 's9'"),
        *((f"s0{division}(u1-4)", "divides by zero") for division in ("/", "//", "%")),
        ("9" * 50, "too large"),
        ("*".join(["s0"] * 100), "too large"),
        ("/".join(["s0"] * 100), "too large"),
        ("1" * (MAX_LENGTH + 1), "characters, which is the limit"),
        ("(" * 5000 + "1" + ")" * 5000, "nested past the limit"),
        ("-" * 20_000 + "1", "nested past the limit"),
        ("+".join(["1"] * 10_000), "nested past the limit"),
    ],
    ids=lambda text: text[:16],
)
def test_a_refusal_names_its_cause_in_a_short_line(size, cause):
    with pytest.raises(ValueError, match=cause) as caught:
        evaluate(size, SYMBOLS)
    assert len(str(caught.value)) < 200
