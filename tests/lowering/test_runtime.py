"""What a lowered module promises its caller."""

import gc
import linecache
import math
import multiprocessing
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.export import Dim

from acc.errors import GuardError, RunError, UsageError, VerificationError
from lowering import assert_agrees, lower, optimize
from tests.support.models import image, planted, small_cnn

BATCH = {"input": {0: Dim("batch", max=8)}}


@pytest.fixture
def model():
    return small_cnn()


@pytest.fixture
def fast(model):
    return lower(model, image(), backend="cpu", dynamic_shapes=BATCH, fallback=False)


def resident_bytes():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096


def test_eight_threads_call_one_module_at_once(model, fast):
    def work(number):
        batches = [image(1 + (number + turn) % 4) for turn in range(5)]
        expected = [model(batch) for batch in batches]
        for turn in range(500):
            torch.testing.assert_close(fast(batches[turn % 5]), expected[turn % 5])

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


@pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="reads /proc")
def test_memory_is_flat_over_ten_thousand_calls(fast, threads):
    threads(1)
    batches = [image(size) for size in (8, 1, 5)]
    for turn in range(11_000):
        fast(batches[turn % 3])
        if turn == 1000:
            before = resident_bytes()
    assert resident_bytes() - before < 1 << 20


def test_a_call_releases_the_gil(threads):
    threads(1)
    fast = lower(lambda x: x @ x, torch.randn(1500, 1500), backend="cpu", verify=False)
    caller = threading.Thread(target=fast, args=[torch.randn(1500, 1500)])
    seen_inside = []
    caller.start()
    while caller.is_alive():
        frame = sys._current_frames().get(caller.ident)
        seen_inside.append(frame is not None and "acc_run" in _line_of(frame))
    assert any(seen_inside)


def _line_of(frame):
    return linecache.getline(frame.f_code.co_filename, frame.f_lineno or 0)


def test_a_later_call_overwrites_no_output(model, fast):
    first = image()
    kept = fast(first)
    fast(image())
    torch.testing.assert_close(kept, model(first))


def test_inputs_may_have_any_strides(model, fast):
    wide = torch.randn(2, 6, 24, 12)
    views = [wide[:, ::2, :12], wide[:, :3, ::2].mT, wide[:1, :1, :12].expand(2, 3, 12, 12)]
    assert_agrees(model, fast, [*views, image().to(memory_format=torch.channels_last)])


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (
            torch.randn(2, 3, 12, 13),
            r"(?s)argument input .* shape \[any, 3, 12, 12\].*dynamic_shapes",
        ),
        (torch.randn(3, 12, 12), "argument input was traced with rank 4"),
        (torch.randn(9, 3, 12, 12), "(?s)batch is 9, and must be from 1 to 8.*other Dims"),
        (torch.randn(0, 3, 12, 12), "batch is 0, and must be from 1 to 8"),
        (image().double(), "argument input was traced with dtype torch.float32"),
        (image().to("meta"), "argument input was traced with device cpu"),
        (image().numpy(), "argument input was traced with type Tensor"),
    ],
)
def test_a_wrong_input_is_refused(fast, given, message):
    with pytest.raises(GuardError, match=message):
        fast(given)


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ((6, 4), "dim 0 of y, declared as half, is 4, and must be 3"),
        ((7, 3), r"dim 0 of x, declared as 2\*half, is 7, and must be 6"),
        ((2, 1), "half is 1, and must be at least 2"),
    ],
)
def test_sizes_that_were_declared_together_must_fit_together(sizes, message):
    def model(x, y):
        return x.sum() * y

    half = torch.export.Dim("half", min=2)
    fast = lower(model, [torch.ones(8), torch.ones(4)], dynamic_shapes=[{0: 2 * half}, {0: half}])
    assert_agrees(model, fast, [(torch.randn(6), torch.randn(3))])
    with pytest.raises(GuardError, match=message):
        fast(*map(torch.ones, sizes))


def test_a_backward_pass_is_an_error(fast):
    x = image().requires_grad_()
    with pytest.raises(UsageError, match="inference only"):
        (fast(x).sum() + x.sum()).backward()
    with torch.inference_mode():
        assert not fast(image()).requires_grad


def test_it_follows_weights_that_are_changed_in_place(model, fast):
    model.load_state_dict(small_cnn().state_dict())
    assert_agrees(model, fast, [image()])
    model[0].weight.data.mul_(2)
    assert_agrees(model, fast, [image()])


@pytest.mark.filterwarnings("ignore:.*fork")
def test_it_runs_in_a_forked_child(model, fast):
    x = image()
    expected = model(x).tolist()

    def child():
        rows = zip(fast(x).tolist(), expected, strict=True)
        assert all(math.dist(a, b) < 1e-4 for a, b in rows)

    fast(x)
    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join(60)
    process.kill()
    assert process.exitcode == 0


@pytest.mark.filterwarnings("ignore:.*fork")
@torch.no_grad()
def test_a_forked_child_builds_without_its_parents_threads():
    layer, x = nn.Linear(256, 256).eval(), torch.randn(200, 256)  # torch shares these out
    expected, fast = layer(x)[0].tolist(), lower(layer, [x])

    def child():
        fast.refit(layer.state_dict())
        twin = pickle.loads(pickle.dumps(fast))
        for each in (twin, lower(layer, [x]), optimize(layer)):
            assert math.dist(each(x)[0].tolist(), expected) < 1e-4

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join(60)
    process.kill()
    assert process.exitcode == 0


@pytest.mark.parametrize("backend", ["cpu", "cuda"])
@pytest.mark.parametrize(
    ("function", "bad"),
    [
        (lambda x, i: nn.functional.embedding(i, x), [0, -1]),
        (lambda x, i: x[i] + 1, [5, 0]),
        (lambda x, i: x[:, i] + 1, [0, -(2**62)]),
        (lambda x, i: x.gather(0, i[:, None]), [2**40, 0]),
        (lambda x, i: x.index_add(0, i, x[:2]), [0, 5]),
        (lambda x, i: 7 // i, [1, 0]),
    ],
)
def test_what_fails_in_eager_fails(function, bad, backend, device_for):
    with device_for(backend):
        x, good, bad = torch.randn(5, 3), torch.tensor([1, 2]), torch.tensor(bad)
    fast = lower(function, [x, good], backend=backend, fallback=False)
    with pytest.raises(RunError, match=r"out of range|divided by zero") as caught:
        fast(x, bad)
    assert caught.value.at.file == __file__
    assert_agrees(function, fast, [(x, good)])


def test_verification_catches_a_wrong_backend(model):
    with pytest.raises(VerificationError, match="disagrees with eager"):
        lower(model, image(), backend=planted)


def test_float64_falls_back_and_the_report_says_so(model):
    fast = lower(model.double(), image().double())
    assert {op.reason for op in fast.report.fallbacks} == {"it has a torch.float64 tensor"}
    assert_agrees(model, fast, [image().double()])


@pytest.mark.parametrize("wrap", [nn.DataParallel, torch.compile, nn.Module.train])
def test_a_wrapped_or_training_model_is_lowered_as_itself(model, wrap):
    fast = lower(wrap(model), image(), fallback=False)
    assert_agrees(model, fast, [image()])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backend": "cup"}, "did you mean 'cpu'"),
        ({"backend": 3}, "backend is a int"),
        ({"precision": "fp16"}, "the cpu backend has no precision 'fp16'"),
        ({"dynamic_shapes": {"inptu": {0: Dim("n")}}}, "did you mean 'input'"),
        ({"dynamic_shapes": {"input": {4: Dim("n")}}}, "has rank 4"),
        ({"dynamic_shapes": {"input": {0: "batch"}}}, "the value 'batch'"),
        ({"leave_to_pytorch": [torch.relu]}, "acc ops"),
    ],
)
def test_a_mistake_in_the_options_is_named(model, options, message):
    with pytest.raises(UsageError, match=message) as caught:
        lower(model, image(), **options)
    assert caught.value.at.file == __file__


@pytest.mark.filterwarnings("ignore:.*left to PyTorch")
def test_a_graph_in_fragments_has_its_layers_built_and_not_every_scrap():
    layer = nn.Linear(4, 4)

    def model(x):
        for step in range(40):
            x = torch.special.bessel_j0(layer(x) if step % 10 == 9 else x * 2)
        return x

    fast = lower(model, x := torch.randn(2, 4))
    built = [ops[0].op for ops in fast.report.partitions]
    assert (len(built), sum("linear" in op for op in built)) == (20, 4)
    assert_agrees(model, fast, [x])


def test_a_layer_stays_native_after_a_selection_that_comes_out_empty():
    layer = nn.Linear(4, 4)

    def model(x):
        (rows,) = torch.where(x[:, 0] > 0)
        return layer(x.index_put((rows,), x[rows] * 2))

    fast, x = lower(model, torch.rand(3, 4)), -torch.rand(3, 4)
    assert_agrees(model, fast, [x, -x])
    with torch.profiler.profile() as profile:
        fast(x)
    assert "aten::addmm" not in {event.name for event in profile.events()}


class Layer:
    def __init__(self, length=3):
        self.keys, self.name, self.sizes = torch.ones(2, length), "a", [1, 2]


SPOILERS = {
    "a further attribute": lambda layer: setattr(layer, "more", 1),
    "one attribute less": lambda layer: delattr(layer, "name"),
    "another class": lambda layer: setattr(layer, "__class__", type("Other", (Layer,), {})),
    "another string": lambda layer: setattr(layer, "name", "b"),
    "an equal bool": lambda layer: setattr(layer, "sizes", [True, 2]),
    "a tuple": lambda layer: setattr(layer, "sizes", (1, 2)),
    "a longer list": lambda layer: layer.sizes.append(3),
    "another dtype": lambda layer: setattr(layer, "keys", layer.keys.double()),
    "another size": lambda layer: setattr(layer, "keys", torch.ones(2, 4)),
    "another layout": lambda layer: setattr(layer, "keys", layer.keys.to_sparse()),
    "another device": lambda layer: setattr(layer, "keys", layer.keys.to("meta")),
}


@pytest.mark.parametrize("spoiler", SPOILERS)
def test_each_of_many_like_objects_is_guarded_and_updated(spoiler):
    def step(layers):
        for layer in layers:
            layer.keys, layer.seen = layer.keys * 2, True

    fast, layers = lower(step, [[Layer(), Layer()]], backend="reference"), [Layer(), Layer()]
    layers[0].name = vars(layers[0]).pop("name")  # the order of attributes does not matter
    fast(layers)
    assert all(layer.seen and layer.keys.eq(2).all() for layer in layers)
    SPOILERS[spoiler](last := Layer())
    with pytest.raises(GuardError, match=r"layers\[1\]"):
        fast([Layer(), last])
