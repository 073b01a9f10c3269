"""Streams, captures, replays, tuning and late errors, against a strict stand-in for CUDA."""

import contextlib
import copy
import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from acc.errors import RunError
from lowering import lower, optimize, profile, stats
from lowering.backends.cuda import machine, replay, reporting
from tests.support import mock_cuda

pytestmark = pytest.mark.skipif(not machine.IS_INTERPRETED, reason="the real one has its own tests")
BATCH = [{0: torch.export.Dim("batch", max=64)}]


@pytest.fixture
def gpu(monkeypatch):
    stand_in = mock_cuda.Gpu().install(monkeypatch)
    with torch.no_grad():
        yield stand_in
    assert not stand_in.violations


def small_model():
    layers = nn.Embedding(9, 16), nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 4)
    return nn.Sequential(*layers).eval()


def tokens(batch=2):
    return torch.randint(9, (batch,))


def lowered(model, **options):
    return lower(model, tokens(), backend="cuda", dynamic_shapes=BATCH, fallback=False, **options)


def call(model, fast, *batches):
    """The results are compared afterwards, so that one which a later call overwrote shows."""
    given = list(map(tokens, batches))
    assert_close(list(map(fast, given)), list(map(model, given)), rtol=0, atol=5e-3)


def test_only_sizes_that_repeat_are_captured(gpu):
    model = small_model()
    fast = lowered(model)
    call(model, fast, *range(3, 13))
    assert not gpu.counts["captures"]
    call(model, fast, 5, 5)
    before = gpu.counts.copy()
    call(model, fast, 5, 5, 5)
    assert gpu.counts - before == {"replays": 3, "triton": 3}  # the kernel that reports


def test_programs_share_one_pool_and_old_graphs_make_room(gpu, monkeypatch):
    monkeypatch.setattr(replay, "MAX_GRAPHS", 2)
    pairs = [(model, lowered(model)) for model in (small_model(), small_model())]
    for batch in (3, 4, 5, 3):
        for pair in pairs * 4:
            call(*pair, batch)
        gpu.clear_workspaces()  # as Inductor does
    gc.collect()
    (pool,) = replay.pools.values()
    assert len(pool._handle.graphs) == 1 + 2 * 2 and gpu.counts["replays"] >= 8


def test_an_input_that_stays_is_read_where_it_is(gpu):
    model, given = small_model(), tokens()
    fast = lowered(model, verify=False)
    for number in range(12):
        given = given.copy_(tokens()) if number < 6 else tokens()
        assert_close(fast(given), model(given))
    assert gpu.counts["replays"] >= 6


def in_threads(gpu, work, count=8):
    ready = threading.Barrier(count)

    def run(number):
        stream = gpu.Stream() if number % 4 else gpu.default_stream
        with gpu.stream(stream), torch.no_grad():
            ready.wait()
            work(number)
            assert gpu.current_stream() is stream

    with ThreadPoolExecutor(count) as pool:
        list(pool.map(run, range(count)))


@pytest.mark.parametrize("failures", [0, 2])
@pytest.mark.filterwarnings("ignore:the call runs without a CUDA graph")
def test_eight_threads_on_their_own_streams(gpu, monkeypatch, failures):
    monkeypatch.setattr(replay, "FIRST_PAUSE", 2)
    monkeypatch.setattr(replay, "MAX_GRAPHS", 2)
    models = small_model(), small_model()
    programs = lowered(models[0], verify=False), lowered(models[1], precision="fp16", verify=False)
    gpu.failures = failures

    def work(number):
        for turn in range(8):
            call(models[number % 2], programs[number % 2], 2 + (number + turn) // 4 % 3)
            for _ in range(5):  # another library's work, on each of the pooled streams in turn
                with gpu.stream(gpu.Stream()), gpu.device():
                    torch.ones(2)
            if turn == number:
                gpu.clear_workspaces()

    in_threads(gpu, work)
    assert gpu.counts["failed captures"] == failures
    assert gpu.counts["replays"] > 8 and gpu.counts["timings"]


def test_a_failed_capture_is_tried_again_later(gpu):
    model, gpu.failures = small_model(), 1
    fast = lowered(model, verify=False)
    with pytest.warns(UserWarning, match="without a CUDA graph for now"):
        call(model, fast, 2, 2, 2)
    assert gpu.current_stream() is gpu.default_stream
    call(model, fast, *[2] * (replay.FIRST_PAUSE - 1))
    assert not gpu.counts["replays"]
    call(model, fast, *[2] * 5)
    assert gpu.counts["replays"]


def test_an_op_in_pytorch_leaves_the_partitions_their_graphs(gpu):
    first, second = (nn.Sequential(*small_model()[1:3], *small_model()[1:3]) for _ in range(2))

    def model(x):
        return second((first(x).abs() + 1).digamma())

    fast = lower(model, torch.randn(2, 16), backend="cuda")
    for x in torch.randn(12, 2, 16):
        before = gpu.counts["replays"]
        assert_close(fast(x), model(x))
    assert gpu.counts["replays"] - before == 2 == len(fast.report.partitions)


@pytest.mark.parametrize(("dear", "kept"), [("cublas", "triton"), ("triton", "linear")])
def test_the_faster_product_is_kept_and_equal_layers_are_timed_once(gpu, dear, kept):
    gpu.costs = {"cublas": 1, "triton": 1, dear: 9}
    layer = nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 16)).half().eval()
    x = torch.randn(2, 16).half()
    fast = lower(layer, x, backend="cuda")
    timings = gpu.counts["timings"]
    lower(copy.deepcopy(layer), x, backend="cuda")
    assert kept in profile(fast, x, repeat=1).kernels[0].name
    assert 0 < timings == gpu.counts["timings"]


def test_a_bad_index_spoils_its_outputs_and_fails_the_next_call_with_no_wait(gpu):
    model = small_model()
    fast = lowered(model)
    waits = gpu.counts["waits"]
    for _ in range(4):  # without a graph, and then with one
        assert fast(torch.tensor([1, 2**40])).isnan().all()
        with pytest.raises(RunError, match=r"earlier call.*out of range"):
            fast(tokens())
        call(model, fast, 2)
    assert gpu.counts["replays"] and gpu.counts["waits"] == waits


def test_an_error_that_no_call_raised_is_a_warning_at_exit(gpu):
    fast = lowered(small_model(), verify=False)
    in_threads(gpu, lambda _: fast(torch.tensor([9, 0])), count=1)
    with pytest.warns(UserWarning, match="out of range"):
        reporting.mailbox().warn_of_unread()


def test_a_late_error_is_its_own_threads_and_optimize_does_not_hide_it(gpu):
    model = optimize(small_model(), backend="cuda")
    model(tokens())
    model(torch.tensor([-1, 0]))
    in_threads(gpu, lambda _: model(tokens()), count=1)
    lowered(small_model())  # its verification does not take the error either
    with pytest.raises(RunError, match="earlier call"):
        model(tokens())
    assert not stats(model).eager_calls


@pytest.mark.parametrize(
    "model",
    [
        lambda table, at: table[at] > 0,
        lambda table, at: table.mul_(table[at].sum()),
        lambda table, at: table[table[at].digamma().argmax(1)],
    ],
)
def test_it_waits_where_a_spoiled_output_would_do_harm(gpu, model):
    table = torch.rand(5, 3)
    fast, before = lower(model, [table.clone(), tokens() % 5], backend="cuda"), table.clone()
    assert "it waits for the GPU" in fast.report.notes[0]
    with pytest.raises(RunError, match="out of range"):
        fast(table, torch.tensor([0, 5]))
    assert torch.equal(table, before)


def test_a_caller_can_capture_a_call(gpu):
    model, given = small_model(), tokens(40)
    fast, graph = lowered(model, precision="fp16"), gpu.CUDAGraph()
    for _ in range(4):
        fast(given)
    with gpu.stream(gpu.Stream()):
        graph.capture_begin(gpu.graph_pool_handle(), capture_error_mode="thread_local")
        result = fast(given)
        graph.capture_end()
    given.copy_(tokens(40))
    graph.replay()
    assert_close(result, model(given), rtol=0, atol=5e-3)
    given[7] = 9
    graph.replay()
    assert result.isnan().all()
    with pytest.raises(RunError, match="out of range"):
        fast(tokens())


def test_a_replay_writes_rows_of_the_callers_own_table(gpu):
    def step(table, at, rows):
        table.index_copy_(0, at, rows.relu())
        return table.sum(0)

    ours, theirs = [torch.zeros(6, 4), torch.zeros(6, 4)], torch.zeros(2, 6, 4)
    fast = lower(step, [ours[0].clone(), torch.tensor([0]), torch.ones(1, 4)], backend="cuda")
    for turn in range(12):
        given = torch.tensor([turn // 2]), torch.randn(1, 4)
        assert_close(fast(ours[turn % 2], *given), step(theirs[turn % 2], *given))
    assert gpu.counts["replays"] >= 2
    with pytest.raises(RunError):
        fast(ours[0], torch.tensor([6]), torch.ones(1, 4))
    assert torch.equal(torch.stack(ours), theirs)


def unordered_turns(gpu, monkeypatch):
    monkeypatch.setattr(replay.Pool, "turn", lambda pool: contextlib.nullcontext())


def pooled_stream(gpu, monkeypatch):
    stream, begin = gpu.Stream(), mock_cuda.Graph.capture_begin

    def borrow():
        with contextlib.suppress(mock_cuda.CudaError), gpu.device():
            for _ in range(32):
                with gpu.stream(gpu.Stream()):
                    torch.ones(1)

    def begin_beside_another_thread(*args, **kwargs):
        begin(*args, **kwargs)
        (thread := threading.Thread(target=borrow)).start(), thread.join()

    monkeypatch.setattr(machine, "private_stream", lambda: stream)
    monkeypatch.setattr(mock_cuda.Graph, "capture_begin", begin_beside_another_thread)


def used_stream(gpu, monkeypatch):
    with gpu.stream(stream := gpu.Stream()):
        gpu.use_cublas()
    monkeypatch.setattr(machine, "private_stream", lambda: stream)


@pytest.mark.parametrize(
    ("mistake", "violation"),
    [(unordered_turns, "no order"), (pooled_stream, "lands in"), (used_stream, "workspace")],
)
@pytest.mark.filterwarnings("ignore:the call runs without a CUDA graph")
def test_the_stand_in_catches_mistakes(gpu, monkeypatch, mistake, violation):
    model = small_model()
    fast = lowered(model, verify=False)
    mistake(gpu, monkeypatch)
    with contextlib.suppress(mock_cuda.CudaError):
        call(model, fast, 2, 2, 2, 2)
        gpu.clear_workspaces()
        with gpu.stream(gpu.Stream()):
            call(model, fast, 2)
    assert violation in gpu.violations[0]
    gpu.violations.clear()
