"""What test_cuda_graphs.py shows with a stand-in, on the real thing. These have not yet run."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from acc.errors import RunError
from lowering import lower
from tests.support.models import image, small_cnn

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.filterwarnings("error:the call runs without a CUDA graph"),
]
CLOSE = {"rtol": 0, "atol": 2e-2}


@pytest.fixture
def embedder():
    layers = nn.Embedding(9, 64), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 64)
    model, tokens = nn.Sequential(*layers).half().cuda().eval(), torch.arange(8).cuda()
    fast = lower(model, tokens, fallback=False)
    with torch.no_grad():
        for _ in range(4):
            fast(tokens)
        yield model, fast, tokens


def test_a_call_is_one_replay_and_does_not_wait(embedder, monkeypatch):
    (model, fast, tokens), replays, replay = embedder, [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: replays.append(replay(g)))
    torch.cuda.set_sync_debug_mode("error")
    try:
        result = fast(tokens)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(replays) == 1
    assert_close(result, model(tokens), **CLOSE)


def test_a_bad_index_fails_the_next_call(embedder):
    model, fast, tokens = embedder
    assert fast(tokens + 2).isnan().all()
    with pytest.raises(RunError, match="earlier call"):
        fast(tokens)
    assert_close(fast(tokens), model(tokens), **CLOSE)


def test_a_caller_can_capture_a_call(embedder):
    (model, fast, tokens), graph = embedder, torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = fast(tokens)
    tokens.add_(1)
    graph.replay()
    assert_close(result, model(tokens), **CLOSE)


@torch.no_grad()
def test_a_graph_outlives_the_workspaces_of_cublas():
    model = nn.Sequential(*(nn.Linear(*sides) for sides in [(8192, 64), (64, 8192)] * 2)).cuda()
    x = torch.randn(8, 8192, device="cuda")
    fast = lower(model.eval(), x, fallback=False)
    for _ in range(8):
        torch._C._cuda_clearCublasWorkspaces(), torch.cuda.empty_cache()
        bystander = torch.zeros(64 << 20, device="cuda")
        assert_close(fast(x), model(x), **CLOSE)
        assert not bystander.any()


def test_replays_at_many_sizes_from_many_threads_and_streams():
    model = small_cnn().cuda()
    dims = [{0: torch.export.Dim("batch", max=64)}]
    fast = lower(model, image().cuda(), dynamic_shapes=dims, fallback=False)

    def work(number):
        with torch.cuda.stream(torch.cuda.Stream()), torch.no_grad():
            batches = [image(1 + (number + n) % 5).cuda() for n in range(30)]
            return batches, [fast(batch).cpu() for batch in batches]

    with ThreadPoolExecutor(8) as pool, torch.no_grad():
        for batches, outputs in list(pool.map(work, range(8))):
            assert_close(outputs, [model(batch).cpu() for batch in batches], **CLOSE)


def test_seeding_inside_forward_is_repeated():
    def noisy(x):
        torch.cuda.manual_seed(3)
        return x + torch.rand_like(x)

    fast = lower(noisy, x := torch.ones(4, device="cuda"))
    assert_close([fast(x), fast(x)], [noisy(x)] * 2)
