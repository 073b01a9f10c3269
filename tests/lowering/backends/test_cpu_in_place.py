"""Caches that grow where they are, and inputs that are updated where they are."""

import copy
import io
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from acc.errors import GuardError, RunError
from acc.torch_private.addresses import address_of
from lowering import lower
from tests.support.row_writes import read_then_write, shift, write_rows, write_then_check

CLOSE = {"rtol": 1e-4, "atol": 1e-4}


class Step(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(20, 3 * 16)

    def forward(self, token, keys, values):
        query, key, value = self.tokens(token).view(-1, 3, 2, 1, 8).unbind(1)
        keys, values = torch.cat([keys, key], 2), torch.cat([values, value], 2)
        return F.scaled_dot_product_attention(query, keys, values), keys, values


@pytest.fixture(scope="module")
def step():
    """Runs a step both ways, and returns the native caches."""
    model, dims = Step().eval(), {0: torch.export.Dim("batch"), 2: torch.export.Dim("length")}
    sample = [torch.tensor([1, 2]), *torch.randn(2, 2, 2, 3, 8).clone()]
    fast = lower(model, sample, dynamic_shapes=[{0: dims[0]}, dims, dims], fallback=False)

    @torch.no_grad()
    def run(token, caches):
        token, before = torch.full((len(caches[0]),), token), [x.clone() for x in caches]
        result = fast(token, *caches)
        assert_close(result, model(token, *before), **CLOSE)
        assert all(map(torch.equal, caches, before))
        return result[1:]

    run.fast = fast
    return run


def started(step):
    return step(1, (torch.randn(2, 2, 3, 8), torch.randn(2, 2, 3, 8)))


def test_a_cache_is_copied_only_when_its_room_runs_out(step):
    caches, moves = started(step), 0
    for token in range(300):
        longer = step(token % 20, caches)
        moves += address_of(longer[0]) != address_of(caches[0])
        caches = longer
    assert 0 < moves <= 5


USES = {
    "fork": lambda caches: caches,
    "crop": lambda caches: [x[:, :, :-2] for x in caches],
    "window": lambda caches: [x[:, :, 2:] for x in caches],
    "beams": lambda caches: [x[[1, 1, 0]] for x in caches],
    "one of the batch": lambda caches: [x[1:] for x in caches],
    "swap": lambda caches: caches[::-1],
    "twice": lambda caches: [caches[0]] * 2,
    "deepcopy": copy.deepcopy,
    "transposed": lambda caches: [x.transpose(0, 1) for x in caches],
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("is_first", [False, True])
def test_no_cache_that_was_kept_is_overwritten(step, use, is_first):
    kept, copies = [], []

    def keep(caches):
        kept.extend(caches), copies.extend(x.clone() for x in caches)
        return caches

    trunk = keep(step(2, started(step)))
    branches = [trunk, USES[use](trunk)]
    for token, branch in enumerate(branches[::-1] if is_first else branches):
        keep(step(token + 7, keep(step(token + 3, branch))))
    assert all(map(torch.equal, kept, copies))


@pytest.mark.parametrize("written", [0, 1])
def test_a_write_to_one_cache_is_not_seen_through_another(step, written):
    both = [old := started(step), step(2, old)]
    other = both[1 - written][0].clone()
    both[written][0].mul_(2)
    assert torch.equal(both[1 - written][0], other)
    step(3, both[0]), step(4, both[1])


def test_threads_may_go_on_from_one_cache(step):
    for _ in range(20):
        with ThreadPoolExecutor(4) as pool:
            forks = list(pool.map(step, range(4), [started(step)] * 4))
        assert len({tuple(keys[0, 0, -1].tolist()) for keys, _ in forks}) == 4


def test_a_cache_outlives_a_failed_call_inference_mode_and_a_file(step):
    caches = started(step)
    with pytest.raises(RunError):
        step.fast(torch.tensor([1, 20]), *caches)
    with torch.inference_mode():
        caches = step(2, caches)
    caches = step(3, caches)
    assert not caches[0].is_inference()
    torch.save(caches, file := io.BytesIO())
    step(4, torch.load(io.BytesIO(file.getvalue()))), step(5, caches)


@pytest.mark.parametrize("model", [write_rows, read_then_write, shift, write_then_check])
def test_an_input_is_updated_wholly_or_not_at_all(model):
    table, at, rows = torch.randn(50, 6), torch.tensor([4, 1]), torch.randn(2, 6)
    fast = lower(model, [table.clone(), at, rows], fallback=False)
    for ours in (table.clone(), table.T.contiguous().T, torch._lazy_clone(table)):
        theirs, before = ours.clone(), table.clone()
        with pytest.raises(RunError):
            fast(ours, torch.tensor([4, 50]), rows)
        assert torch.equal(ours, theirs)
        assert_close(fast(ours, at, rows), model(theirs, at, rows))
        assert torch.equal(ours, theirs) and torch.equal(table, before) and ours._version
    with pytest.raises(GuardError, match="shares memory"):
        fast(table, at, table[3:5])


def test_a_write_to_some_rows_touches_no_others():
    table, at, rows = torch.zeros(50_000, 64), torch.tensor([4, 1]), torch.rand(2, 64)
    fast = lower(write_rows, [table, at, rows], fallback=False)
    with torch.profiler.profile(profile_memory=True) as profile:
        fast(table, at, rows)
    assert max(event.cpu_memory_usage for event in profile.events()) < table.nbytes / 100


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_few_queries_attend_to_any_number_of_keys(dtype, threads):
    def attend(queries, keys, values, mask):
        return [
            F.scaled_dot_product_attention(q, keys.float(), values.float(), mask, enable_gqa=True)
            for q in queries
        ]

    def call(length):
        queries = [torch.randn(2, heads, n, 32) for heads, n in [(3, 1), (6, 1), (21, 1), (6, 4)]]
        keys, values = (torch.randn(2, 3, length, depth).to(dtype) for depth in (32, 80))
        return [queries, keys, values, torch.rand(2, 1, 1, length) > 0.3]

    length = torch.export.Dim("length")
    dims = {"keys": {2: length}, "values": {2: length}, "mask": {3: length}}
    fast = lower(attend, call(9), dynamic_shapes=dims, fallback=False)
    for count, length in enumerate((1, 2, 63, 64, 65, 200, 700), 1):
        threads(count)
        assert_close(fast(*(given := call(length))), attend(*given), **CLOSE)
