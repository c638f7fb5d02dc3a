"""What is proved about arithmetic on open sizes holds at every size."""

import operator

from hypothesis import given, settings
from hypothesis import strategies as st
from tvm import tirx

from apollo_tvm.frontend.sizes.least_sizes import LeastSizes
from apollo_tvm.frontend.torch.symbols import _floor_divide
from relay_passes.expr.index import Axis, Size, as_index, greatest, least
from relay_passes.expr.term import substitute

N = tirx.Var("n", "int64")
STEPS = {"+": operator.add, "*": operator.mul, "//": operator.floordiv, "%": operator.mod}
chains = st.lists(
    st.tuples(st.sampled_from(["+", "min", "max"]), st.integers(-7, 7))
    | st.tuples(st.sampled_from(["*", "//", "//", "%"]), st.integers(1, 5)),
    max_size=5,
)


def through(chain, length):
    steps = STEPS | ({"min": min, "max": max} if isinstance(length, int) else {"min": least, "max": greatest})
    for step, number in chain:
        length = steps[step](length, number)
    return length


@settings(max_examples=400)
@given(chains, chains, st.integers(0, 9))
def test_a_difference_of_lengths_is_proved_positive_only_if_it_always_is(first, second, smallest):
    size = Size(N, 128, smallest)
    slack = through(first, size.index) - through(second, size.index)
    values = {n: through(first, n) - through(second, n) for n in range(smallest, 150)}
    assert all(substitute([slack], {size: as_index(n)})[0].value == values[n] for n in list(values)[:40:3])
    assert not (slack - min(values.values()) - 1).never_negative


@settings(max_examples=200)
@given(chains)
def test_no_size_that_fits_is_below_the_least(chain):
    (sizes := LeastSizes()).learn(through(chain, Size(N).index))
    assert all(through(chain, n) < 0 for n in range(min(sizes.least.get(Size(N), 0), 5000)))


@settings(max_examples=200)
@given(chains, st.integers(-3, 3), st.integers(-3, 3), st.integers(0, 9))
def test_a_quotient_by_an_open_row_keeps_its_values(chain, longer, shift, smallest):
    size = Size(N, 128, smallest)
    width = greatest(through(chain, size.index), 1)
    i, j = Axis("i", size.index), Axis("j", width)
    row = (i.index * (width + longer) + j.index + shift) // width
    for n in range(smallest, smallest + 6):
        w = max(through(chain, n), 1)
        for a, b in {(a, b) for a in (0, n - 1) for b in (0, w - 1) if n}:
            got = substitute([row], {size: as_index(n), i: as_index(a), j: as_index(b)})[0]
            assert got.value == (a * (w + longer) + b + shift) // w


def test_the_last_window_of_strides_after_strides_lies_inside():
    n = Size(N, 128, 20).index
    once = (n - 10) // 5 + 1
    twice = (once - 3) // 2 + 1
    assert (n - (5 * (once - 1) + 10)).never_negative and (once - (2 * (twice - 1) + 3)).never_negative


@given(st.integers(-9, 9), st.integers(1, 9))
def test_torchs_quotient_by_a_length_of_unknown_sign(shift, turn):
    quotient = _floor_divide([3 * Size(N).index + shift, Size(N).index - turn])
    for n in set(range(14)) - {turn}:
        assert substitute([quotient], {Size(N): as_index(n)})[0].value == (3 * n + shift) // (n - turn)
