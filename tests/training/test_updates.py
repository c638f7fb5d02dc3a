"""Assignments to a buffer cost what they write, and give what eager mode gives."""

import pytest
import torch
import transformers

from tests.training.test_backend import assert_close, compiled, fresh, in_torch  # noqa: F401


def row(buffer, x, at):
    buffer.index_copy_(1, at[:1], x[:, :1].exp())
    return x + 1


def rows(buffer, x, at):
    buffer[:, at] = x.exp()
    return x + 1


def slices(buffer, x, at):
    buffer[:, 3:9:2] = x * 2
    buffer[:, -1] = x[:, 0]
    return buffer[:, 2:5] + x


def read_first(buffer, x, at):
    old = buffer[:, 4:7].clone()
    buffer[:, 5:8] = old + x
    return old


def added(buffer, x, at):
    buffer.index_add_(0, at[:1] % 2, x.sum().expand(1, *buffer.shape[1:]))
    return x + 1


def read_later(buffer, x, at):
    new = buffer.index_copy(1, at[:1], x[:, :1])
    difference = new - buffer
    buffer.copy_(new)
    return difference


def returned(buffer, x, at):
    new = buffer.index_copy(1, at[:1], x[:, :1])
    buffer.copy_(new)
    return new


def empty_slice(buffer, x, at):
    buffer[:, 5:2] = 2
    return buffer[:, :3] * x


def only_an_empty_slice(buffer, x, at):
    buffer[:, 5:2] *= 0.5
    return x


def arguments(length):
    return torch.randn(4, length, 5), torch.randn(4, 3, 5), torch.tensor([7, 2, 7])


@pytest.mark.parametrize(
    "function", [row, rows, slices, read_first, added, read_later, returned, empty_slice, only_an_empty_slice]
)
def test_an_update_is_eagers(function):
    (ours, plans), (buffer, x, at) = compiled(function), arguments(1000)
    expected = buffer.clone()
    results = [(ours(buffer, x + n, at), function(expected, x + n, at)) for n in range(2)]
    assert_close([buffer, *(got for got, _ in results)], [expected, *(want for _, want in results)])
    assert not in_torch(plans)
    written = sum(kernel.bytes_written for kernel in plans[0].kernels)
    assert (written < buffer.nbytes) is (function not in (read_later, returned))


def test_a_row_fuses_with_what_computes_it_at_any_length():
    ours, plans = compiled(row, dynamic=True)
    for length in (9, 40):
        buffer, x, at = arguments(length)
        expected = buffer.clone()
        assert_close([ours(buffer, x, at), buffer], [row(expected, x, at), expected])
    assert any({"exp", "put"} <= {each.op for each in k.operators} for k in plans[0].kernels)


@pytest.mark.parametrize("function", [row, rows])
def test_a_position_past_the_end_changes_nothing(function):
    buffer, x, at = arguments(7)
    before = buffer.clone()
    with pytest.raises(IndexError):
        compiled(function)[0](buffer, x, at)
    assert torch.equal(buffer, before)


def test_a_buffer_that_is_not_dense_is_updated():
    whole, x, at = arguments(20)
    expected = whole.clone()
    compiled(row)[0](whole[:, ::2], x, at)
    row(expected[:, ::2], x, at)
    assert_close(whole, expected)


def test_generate_with_a_static_cache_gives_eagers_tokens():
    sizes = {"hidden_size": 64, "intermediate_size": 48, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.LlamaConfig(vocab_size=99, num_hidden_layers=1, initializer_range=0.5, **sizes)
    model, ids = transformers.LlamaForCausalLM(config).eval(), torch.arange(5, 11)[None]

    def generate():
        cache = {"cache_implementation": "static", "max_cache_len": 512}
        return model.generate(ids, **cache, max_new_tokens=6, min_new_tokens=6, do_sample=False)

    expected = generate()
    model.forward, plans = compiled(model.forward, dynamic=False)
    assert torch.equal(generate(), expected)
    assert not in_torch(plans)
    assert max(kernel.bytes_written for kernel in plans[-1].kernels) < 512 * 32 * 4


def test_a_tensor_is_whole_after_an_update_that_turns_out_empty():
    def program(x):
        x[x.shape[0] - 6 : -1 : 3] = 0.5
        return x * 2

    compiled = torch.compile(program, backend="apollo", dynamic=True)
    for length in (12, 5, 4):
        torch.testing.assert_close(compiled(torch.arange(length) + 1.0), program(torch.arange(length) + 1.0))
