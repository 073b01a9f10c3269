"""`dynamic_shapes=True` frees what the model does not pin, and never refuses to lower."""

import math
import pickle

import pytest
import torch
import torchvision
import transformers
from torch import nn

from acc import acc_tracer
from acc.errors import GuardError
from lowering import load, lower
from passes import default_pipeline
from passes.shapes.dynamic import FreeSizes

pytestmark = pytest.mark.usefixtures("no_gradients")
LINEAR = nn.Linear(12, 2).eval()


@pytest.fixture
def no_gradients():
    with torch.no_grad():
        yield


def freed(model, *args, spec=True):
    module = default_pipeline(dynamic_shapes=spec).run(acc_tracer.trace(model, list(args)))
    return module, [pattern.shape for pattern in module.convention.tensor_patterns()]


def joined_plus(x, y, z):
    return torch.cat([x, y]) + z


def through_a_view(x):
    y = x * 2
    y.flatten().add_(1)
    return y


@pytest.mark.parametrize(
    ("model", "sample", "left", "other"),
    [
        (LINEAR, [(3, 12)], [(None, 12)], [(1, 12)]),
        (lambda x: LINEAR(x.flatten(1)), [(5, 3, 4)], [(None, 3, 4)], [(2, 3, 4)]),
        (lambda x: x.view(x.size(0), 12) + 1, [(5, 3, 4)], [(None, 3, 4)], [(2, 3, 4)]),
        (torch.add, [(1, 3), (4, 3)], [(1, None), (None, None)], [(1, 2), (6, 2)]),
        (torch.add, [(1, 3), (1, 3)], [(None, None)] * 2, [(5, 2), (5, 2)]),
        (lambda x: x.sum(0), [(0, 3)], [(0, None)], [(0, 1)]),
        (lambda x, y: x[1:] + y, [(4,), (3,)], [(None,), (None,)], [(9,), (8,)]),
        (lambda x, y: x.repeat(2) + y, [(4,), (8,)], [(None,), (None,)], [(1,), (2,)]),
        (joined_plus, [(2,), (3,), (5,)], [(None,)] * 3, [(4,), (4,), (8,)]),
        (lambda x: sum(x) + 1, [(3, 2)], [(3, None)], [(3, 5)]),
        (lambda x: x if x.shape[0] > 1 else -x, [(1, 2)], [(1, None)], [(1, 5)]),
        (lambda x: x / math.sqrt(x.shape[1] / 2), [(3, 2)], [(None, 2)], [(5, 2)]),
        (lambda x: -x if x.shape == (3, 2) else x, [(3, 2)], [(3, 2)], [(3, 2)]),
        (lambda x: x.view(-1, 4) + 1, [(8,)], [(None,)], [(20,)]),
        (through_a_view, [(1, 3)], [(1, None)], [(1, 5)]),
    ],
)
def test_a_size_is_free_unless_the_model_pins_it(model, sample, left, other):
    module, shapes = freed(model, *map(torch.randn, sample))
    assert shapes == left
    call = list(map(torch.randn, other))
    torch.testing.assert_close(module(*call), model(*call))


def test_sizes_that_go_together_are_held_together():
    module, _ = freed(joined_plus, *map(torch.randn, (2, 3, 5)))
    with pytest.raises(GuardError):
        module(*map(torch.randn, (2, 3, 6)))


def test_only_the_listed_sizes_are_freed():
    spec = FreeSizes(frozenset({(0, 0), (0, 1), (1, 0)}))
    assert freed(torch.add, *torch.randn(2, 3, 4), spec=spec)[1] == [(None, 4), (None, 4)]


def test_state_that_grows_can_be_freed():
    class History(nn.Module):
        def __init__(self):
            super().__init__()
            self.seen = torch.ones(2)

        def forward(self, x):
            self.seen = torch.cat([self.seen, x])
            return self.seen.sum()

    fast = lower(History(), [torch.ones(1)], dynamic_shapes=FreeSizes(frozenset({(1, 0)})))
    assert [fast(torch.ones(1)).item() for _ in range(3)] == [3, 4, 5]


def test_resnet_takes_any_batch_and_image_size():
    model = torchvision.models.ResNet(torchvision.models.resnet.BasicBlock, [1, 1, 1, 1]).eval()
    module, shapes = freed(model, torch.randn(1, 3, 32, 32))
    assert shapes == [(None, 3, None, None)]
    image = torch.randn(2, 3, 45, 17)
    torch.testing.assert_close(module(image), model(image), atol=1e-4, rtol=1e-4)


def test_bert_stays_free_when_it_is_saved_or_pickled(tmp_path):
    sizes = {"hidden_size": 24, "num_hidden_layers": 1, "intermediate_size": 8, "vocab_size": 50}
    model = transformers.BertModel(transformers.BertConfig(**sizes)).eval()

    def call(batch, length):
        return torch.randint(50, (batch, length)), torch.ones(batch, length).tril(2).long()

    fast = lower(model, call(1, 6), dynamic_shapes=True, backend="reference")
    fast.save(tmp_path / "bert.acc")
    other = call(3, 9)
    for each in (fast, load(tmp_path / "bert.acc"), pickle.loads(pickle.dumps(fast))):
        torch.testing.assert_close(each(*other)[0], model(*other)[0], atol=1e-4, rtol=1e-4)


def test_gpt2_takes_a_cache_of_any_length():
    config = transformers.GPT2Config(n_embd=16, n_head=2, n_layer=2, vocab_size=50)
    model = transformers.GPT2LMHeadModel(config).eval()

    def call(batch, past):
        ids = torch.arange(batch * (past + 1)).view(batch, -1)
        mask = torch.ones_like(ids).index_fill(1, torch.tensor(0), 0)
        cache = model(ids[:, :-1], use_cache=True).past_key_values
        return {"input_ids": ids[:, -1:], "attention_mask": mask, "past_key_values": cache}

    fast = lower(model, [], sample_kwargs=call(1, 4), dynamic_shapes=True)
    assert not fast.report.fallbacks
    for sizes in ((1, 5), (3, 2)):
        expected = model(**call(*sizes)).logits
        torch.testing.assert_close(fast(**call(*sizes)).logits, expected, atol=1e-4, rtol=1e-4)


def test_sizes_that_are_padded_and_halved_in_turn_build():
    swin = torchvision.models.SwinTransformer([4, 4], 8, [1, 1, 1, 1], [1, 1, 1, 1], [7, 7]).eval()
    fast = lower(swin, torch.randn(2, 3, 64, 64), backend="reference", dynamic_shapes=True)
    x = torch.randn(3, 3, 64, 64)
    torch.testing.assert_close(fast(x), swin(x), rtol=1e-4, atol=1e-4)


def test_sizes_whose_formulas_grow_without_bound_are_pinned():
    stages = [2, 2, 2, 2], [1, 1, 1, 1]
    swin = torchvision.models.video.SwinTransformer3d([2, 4, 4], 8, *stages, [8, 7, 7]).eval()
    fast = lower(swin, torch.randn(2, 3, 16, 32, 32), backend="reference", dynamic_shapes=True)
    x = torch.randn(3, 3, 16, 32, 32)
    torch.testing.assert_close(fast(x), swin(x), rtol=1e-4, atol=1e-4)
