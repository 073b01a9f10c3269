"""The memory that a native call is given: inputs of any layout, outputs, and the pool of arenas."""

import mmap
import threading
import time
import weakref

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.export import Dim

from acc.errors import RunError
from lowering import lower
from lowering.backends.cpu.runtime import arenas, native
from lowering.kit.weights import Weights
from lowering.runtime.module import parts_of

MEGABYTE = 1 << 20
ROWS = [{0: Dim("n")}]


def program_of(model, *sample, **options):
    built = parts_of(lower(model, sample, backend="cpu", verify=False, **options))[1]
    return built.stitched.builders[0].load(Weights(built.optimized))


def misaligned(tensor):
    data = bytearray(1) + tensor.detach().numpy().tobytes()
    return torch.frombuffer(data, dtype=tensor.dtype, offset=1).view(tensor.shape)


def table(x):
    """It stores 4 n^2 bytes between two kernels."""
    return (x[:, None] * x).softmax(1) @ x


@pytest.fixture
def held(monkeypatch):
    """The length of each arena that is alive."""
    lengths, allocate = weakref.WeakKeyDictionary(), arenas.allocate

    def counted(length):
        block = allocate(length)
        lengths[block.untyped_storage()] = length
        return block

    monkeypatch.setattr(arenas, "_idle", [])
    monkeypatch.setattr(arenas, "allocate", counted)
    return lambda: list(lengths.values())


@pytest.fixture
def fast_table():
    return lower(table, torch.ones(9), backend="cpu", dynamic_shapes=ROWS, verify=False)


@pytest.mark.parametrize(
    "odd",
    [
        misaligned,
        lambda x: torch.complex(x, -x).conj().imag,
        lambda x: torch._neg_view(-x),
        lambda x: x.T.contiguous().T,
        lambda x: torch.stack([x, x], 2)[..., 1],
    ],
    ids=["misaligned", "conjugate", "negative", "transposed", "strided"],
)
def test_native_code_reads_only_plain_aligned_memory(odd, monkeypatch):
    model, x = nn.Embedding(700, 32).requires_grad_(False), torch.randn(700, 32)
    model.weight.data = odd(model.weight.data)
    program, run = program_of(lambda x: x * model.weight, x), native.NativeProgram.run

    def checked(program, plan, addresses):
        assert not any(at % 4 for at in (*addresses, *(w.data_ptr() for w in program.weights)))
        return run(program, plan, addresses)

    monkeypatch.setattr(native.NativeProgram, "run", checked)
    assert torch.equal(program(odd(x))[0], x * model.weight)


@pytest.mark.parametrize(
    "mode",
    [lambda: FakeTensorMode(allow_non_fake_inputs=True), lambda: torch.device("meta")],
    ids=["fake", "meta"],
)
def test_outputs_copies_and_arenas_are_real_under_any_mode(mode, held):
    program, x = program_of(table, torch.ones(9), dynamic_shapes=ROWS), torch.randn(2000)
    inputs = x[:9], x[::2]
    with mode():
        outputs = [program(each)[0] for each in inputs]
    torch.testing.assert_close(outputs, list(map(table, inputs)))


@pytest.mark.skipif(not hasattr(torch.Tensor, "const_data_ptr"), reason="needs a newer torch")
def test_a_call_does_not_count_as_a_write_to_its_input():
    x = torch.randn(9)
    program, twin = program_of(table, x), torch._lazy_clone(x)
    program(x)
    assert torch._C._is_cow_tensor(x) and torch._C._is_cow_tensor(twin)


def test_a_large_expanded_input_is_read_where_it_lies():
    layer = nn.Linear(64, 3)

    def model(x, scale):
        return layer(x[-5:]) * scale, x[:, 1].sum()

    sample, dims = [torch.ones(9, 64), torch.ones(3)], [{0: Dim("n", min=5)}, None]
    fast = lower(model, sample, backend="cpu", dynamic_shapes=dims)
    for x in (torch.ones(1, 64).cumsum(1), torch.ones(2**18, 1), torch.ones(1, 1)):
        inputs = x.expand(2**18, 64), torch.randn(3)
        with torch.no_grad():
            torch.testing.assert_close(fast(*inputs), model(*inputs))


def test_an_expanded_input_may_be_larger_than_memory():
    fast = lower(lambda x: x[:2].sum(), torch.ones(9, 8), dynamic_shapes=[{0: Dim("n", min=2)}])
    assert fast(torch.ones(8).expand(2**50, 8)) == 16


def test_offsets_past_32_bits():
    try:  # only a few of its pages are ever touched
        pages = mmap.mmap(-1, 3 * (2**30 + 64) * 4, flags=mmap.MAP_PRIVATE)
    except OSError:
        pytest.skip("needs 12 GB of addresses")
    layers = nn.Linear(32, 3), nn.Conv1d(32, 3, 3), nn.ConvTranspose1d(32, 3, 2)
    layers += (nn.Conv1d(32, 32, 3, groups=32), nn.GRU(32, 3))

    def model(x, at):
        ends = x[:, -32:]
        results = [
            ends.sum(0),
            x[at, -1],
            ends @ ends.T,
            layers[0](ends),
            layers[-1](ends[:, None]),
        ]
        results += [layer(ends.T[None]) for layer in layers[1:-1]]
        attended = nn.functional.scaled_dot_product_attention(*[ends[None, None]] * 3)
        return *results, attended, nn.functional.embedding_bag(at[None], ends)

    x, at = torch.frombuffer(pages, dtype=torch.float32).view(3, -1), torch.tensor([2, 0])
    x[:, -32:] = torch.randn(3, 32)
    dims = [{1: Dim("n", min=32)}, None]
    fast = lower(model, [torch.ones(3, 40), at], dynamic_shapes=dims, fallback=False)
    with torch.no_grad():
        expected = model(x[:, -32:].contiguous(), at)
    torch.testing.assert_close(fast(x, at), expected)


def test_a_transposed_convolution_needs_no_more_arena_than_its_tensors():
    program = program_of(nn.ConvTranspose2d(16, 16, 16, 2, 7), torch.ones(1, 16, 256, 256))
    assert program.plan((2,)).arena_bytes < 21 * MEGABYTE  # 4 in and 16 out


def test_programs_share_one_arena(held, fast_table):
    other = lower(lambda x: table(x) + 1, torch.ones(1000), backend="cpu", verify=False)
    for fast in (fast_table, other, fast_table):
        fast(torch.ones(1000))
    assert len(held()) == 1


def test_the_arenas_of_many_threads_are_given_back(held, fast_table, monkeypatch):
    together, borrow = threading.Barrier(12), arenas.borrow
    monkeypatch.setattr(arenas, "borrow", lambda length: (borrow(length), together.wait())[0])
    callers = [threading.Thread(target=fast_table, args=[torch.ones(1800)]) for _ in range(12)]
    for caller in callers:
        caller.start()
    for caller in callers:
        caller.join()
    assert 0 < sum(held()) < 64 * MEGABYTE


def test_a_large_arena_stays_only_while_calls_need_it(held, fast_table, monkeypatch):
    monkeypatch.setattr(arenas, "_MAX_SECONDS", float("inf"))
    for small_calls, is_kept in ((200, True), (200, True), (300, False)):
        fast_table(torch.ones(3000))
        for _ in range(small_calls):
            fast_table(torch.ones(9))
        assert (sum(held()) > MEGABYTE) == is_kept


def test_a_large_arena_goes_when_no_call_comes(held, fast_table, monkeypatch):
    monkeypatch.setattr(arenas, "_MAX_SECONDS", 0)
    fast_table(torch.ones(3000))
    for _ in range(600):
        time.sleep(0.1 * bool(held()))
    assert not held()


@pytest.mark.parametrize("length", [2**25, 2**31, 2**32, 2**40])
def test_an_arena_that_cannot_be_had_is_an_error(length, fast_table):
    """From 2**31, its size in bytes is 0 in 64 bits."""
    with pytest.raises(RunError, match="more memory than there is"):
        fast_table(torch.ones(1).expand(length))
    torch.testing.assert_close(fast_table(torch.ones(9)), torch.ones(9))
