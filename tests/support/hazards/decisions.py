"""Python code that computes with, and decides from, sizes and values."""

import collections
import enum
import math
import types

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from tests.support.hazard_harness import case, module_of, randn_calls, sized_calls


@case("control-flow", may_refuse=True)
def loop_until_converged():
    """The number of iterations depends on values."""

    def forward(self, x):
        while x.abs().max() > 1:
            x = x / 2
        return x * 1

    return module_of(forward), [(torch.full((3,), top),) for top in (7.0, 6.0, 100.0)]


@case("control-flow", may_refuse=True)
def expert_chosen_by_a_value():
    """A tensor indexes a ModuleList, a list and a dict."""

    def forward(self, x):
        best = x.argmax()
        return self.experts[best](x) * [1, 2][best] + {0: 5, 1: 7}[best.item()]

    experts = nn.ModuleList([nn.Tanh(), nn.Sigmoid()])
    calls = [(torch.tensor(values),) for values in ([2.0, 1.0], [3.0, 0.0], [0.0, 1.0])]
    return module_of(forward, experts=experts), calls


@case("control-flow", may_refuse=True)
def early_exit_on_an_empty_selection():
    """A size that depends on values decides."""

    def forward(self, x):
        kept = x[x > 0]
        return x.new_zeros(()) if kept.numel() == 0 else kept.mean()

    return module_of(forward), [(torch.rand(4) * sign,) for sign in (1, 1, -1)]


@case("control-flow", may_refuse=True)
def python_builtins_on_tensors():
    """`max`, `sorted`, `any` and `in` compare values in Python."""

    def forward(self, x):
        low, *_ = sorted(x)
        return max(x[0], x[1]) + low + any(x > 5) + (2.0 in x)

    rows = ([1.0, 3.0, 4.0], [0.0, 1.0, 3.0], [9.0, 2.0, 1.0])
    return module_of(forward), [(torch.tensor(row),) for row in rows]


@case("control-flow", may_refuse=True)
def fallback_when_a_view_fails():
    """The path through `except` is taken for other sizes."""

    def forward(self, x):
        try:
            return x.view(-1, 2).sum(1)
        except RuntimeError:
            return x * 2

    return module_of(forward), sized_calls((5,), (5,), (4,))


@case("control-flow", may_refuse=True)
def fallback_when_a_view_fails_on_strides():
    """`view` refuses strides that `reshape` takes."""

    def forward(self, x):
        try:
            return x.view(-1) * 2
        except RuntimeError:
            return x.flatten() * 3

    return module_of(forward), [(torch.randn(3, 3),), (torch.randn(3, 3).t(),)]


@case("control-flow", may_refuse=True)
def fallback_when_an_index_fails():
    """An error that depends on values, caught in the sample."""

    def forward(self, x, index):
        try:
            return x[index] * 2
        except IndexError:
            return x[:1] * 0

    return module_of(forward), [(torch.randn(3), torch.tensor([n])) for n in (7, 8, 1)]


@case("control-flow", may_refuse=True)
def structural_match_on_a_shape():
    """`match` unpacks a size and compares its entries."""

    def forward(self, x):
        match x.shape:
            case (1, _):
                return x[0] * 1
            case (rows, int(columns)):
                return x.sum(0) / (rows * columns)

    return module_of(forward), sized_calls((3, 4), (2, 4), (1, 4))


@case("python", may_refuse=True)
def sizes_through_math_and_numpy():
    """A size that leaves torch comes back as a number that still depends on it."""

    def forward(self, x):
        n = x.shape[-1]
        scale = math.log2(n) + np.sqrt(n) + np.prod(x.shape) + int(n**0.5) + n.bit_length()
        return x * scale + len(str(n)) + len([0] * n) + sum(range(n))

    return module_of(forward), sized_calls((2, 9), (2, 9), (2, 16), (3, 9))


@case("python", may_refuse=True)
def size_as_a_key():
    """A size formatted into a name picks a layer."""

    def forward(self, x):
        return self.heads[f"w{x.size(1)}"](x) + {(2, 3): 1.0}.get(tuple(x.shape), 2.0)

    heads = nn.ModuleDict({"w3": nn.Tanh(), "w4": nn.ReLU()})
    return module_of(forward, heads=heads), sized_calls((2, 3), (2, 3), (2, 4), (5, 3))


@case("python", may_refuse=True)
def padding_to_a_multiple():
    """Arithmetic on sizes rounds as Python does."""

    def forward(self, x):
        n = x.size(-1)
        blocks, rest = divmod(n, 4)
        padded = F.pad(x, (0, -n % 4)).unflatten(-1, (math.ceil(n / 4), 4))
        return padded * (blocks - rest) / round(n / 2) + min(n, 6) + (n > 5)

    return module_of(forward), sized_calls((2, 5), (2, 5), (2, 3), (2, 8))


@case("python", may_refuse=True)
def squeeze_drops_the_batch():
    """`squeeze()` gives another rank at batch 1, and a later negative dim another axis."""

    def forward(self, x):
        h = x.mean(-1, keepdim=True).squeeze()
        return h.transpose(0, -1) * h.dim()

    return module_of(forward), sized_calls((2, 3, 4), (5, 3, 4), (1, 3, 4))


@case("python", may_refuse=True)
def number_of_chunks_varies():
    """Each way of using a split's parts sees all of them."""

    def forward(self, x):
        last = x.split(2)[-1] * 2
        return last, torch.cat(x.split(2)[::-1]), torch.cat((x,) + x.split(3))  # noqa: RUF005

    return module_of(forward), sized_calls((4,), (4,), (7,), (2,))


@case("python", may_refuse=True)
def lengths_read_from_a_tensor():
    """`item` and `tolist` feed slices, splits and arithmetic."""

    def forward(self, x, lengths):
        first, second = x.split(lengths.tolist())
        return first.sum() / lengths[0].item(), second * 1, x[: lengths.max()] * 1

    return module_of(forward), [(torch.randn(5), torch.tensor(n)) for n in ([2, 3], [4, 1])]


@case("python", may_refuse=True)
def tensor_rebuilt_from_its_elements():
    """Lists of 0-dim tensors and of sizes go into constructors."""

    def forward(self, x):
        pair = torch.tensor([x.min(), x.max()])
        legacy = torch.Tensor([len(x)]) + torch.LongTensor(list(x.shape))
        sizes = torch.tensor(x.shape) + legacy.to(x.device)
        return pair, sizes, x.new_tensor([x[0].item()]), x.new(len(x)).fill_(1)

    return module_of(forward), sized_calls((3,), (3,), (4,))


@case("python", may_refuse=True)
def python_numbers_returned():
    """A result may be a size, a float or a bool."""

    def forward(self, x):
        return x.shape, len(x), x.numel() / 2, int(x.argmax()), bool(x.sum() > 0), f"{len(x)} rows"

    return module_of(forward), [(torch.arange(float(n)) * s,) for n, s in ((3, 1), (3, -1), (4, 1))]


@case("python", may_refuse=True)
def type_of_a_size_is_int():
    """`type(n) is int` and `type(batch) is dict` hold while tracing."""

    def forward(self, batch):
        x = batch["x"] if type(batch) is dict else batch
        n = x.shape[0]
        return x * (n if type(n) is int else -1) + (type(x.shape) is torch.Size)

    return module_of(forward), [({"x": torch.randn(n)},) for n in (3, 3, 4)]


@case("python", may_refuse=True)
def weights_scaled_by_their_own_value():
    """A parameter read into Python, and changed by the model."""

    def forward(self, x):
        self.gain += 1
        return x * float(self.gain)

    return module_of(forward, gain=nn.Buffer(torch.zeros(()))), randn_calls((3,), n=3)


class Pooling(enum.Enum):
    MEAN = enum.auto()
    MAX = enum.auto()


@case("signature", may_refuse=True)
def enum_callable_and_namespace_arguments():
    """Arguments of every Python kind are guarded."""

    def forward(self, x, pooling, activation, options):
        pooled = x.mean(0) if pooling is Pooling.MEAN else x.amax(0)
        return activation(pooled) * options.gain

    def call(pooling=Pooling.MEAN, activation=torch.tanh, gain=2):
        return torch.randn(3, 4), pooling, activation, types.SimpleNamespace(gain=gain)

    calls = [call(), call(), call(Pooling.MAX), call(activation=torch.relu), call(gain=3)]
    return module_of(forward), calls


@case("signature", may_refuse=True)
def equal_scalars_of_other_types():
    """1, 1.0 and True promote differently."""
    calls = [(torch.tensor([True, False]), one) for one in (1, 1.0, True)]
    return module_of(lambda self, x, one: x + one), calls


@case("signature", may_refuse=True)
def dict_read_in_order():
    """The order of a dict matters once the model iterates over it."""
    model = module_of(lambda self, parts: torch.cat([*{**parts}.values()]))
    return model, [({key: torch.randn(2) for key in order},) for order in ("ab", "ab", "ba")]


@case("signature", may_refuse=True)
def more_inputs_than_the_sample():
    """An extra tensor in `*args` or in a list is not dropped."""
    model = module_of(lambda self, parts, *more: sum(parts) + sum(more))
    x, y = torch.randn(2, 3)
    return model, [([x], y), ([y], x), ([x, y], y), ([x], y, y)]


@case("signature")
def unusual_containers_returned():
    """Ordered dicts, None, empty containers and a tensor that appears twice."""

    def forward(self, x):
        h = x.relu()
        return collections.OrderedDict(b=h, a=[None, (), {1: h, (2, 3): x.min(0)}], c="text")

    return module_of(forward), randn_calls((3, 4))


@case("dtype", may_refuse=True)
def dtype_changes_between_calls():
    """A constant that was chosen for one dtype is not used for another."""

    def forward(self, x):
        return x.masked_fill(x < 0, torch.finfo(x.dtype).min)

    return module_of(forward), [(torch.randn(4, dtype=d),) for d in (torch.float32, torch.float64)]


@case("dtype")
def numpy_scalars_and_arrays_as_operands():
    """NumPy's numbers promote as Python's do, and its arrays as tensors do."""

    def forward(self, x, counts):
        table = torch.from_numpy(np.arange(4) / 2).to(x.device)
        return np.float32(2) * x, counts * np.float64(0.5), x + table, x[np.array([2, 0])]

    return module_of(forward), [(torch.randn(4), torch.randint(9, (4,))) for _ in range(2)]


@case("dtype")
def reflected_operators_on_integers():
    """A number on the left of each operator."""

    def forward(self, n):
        return 7 / n, 7 // n, -7 % n, 2**n, 1.5 - n, 0.5**n, 1 << n, 6 & n, True ^ (n > 2)

    return module_of(forward), [(torch.randint(1, 6, (5,), dtype=torch.int32),) for _ in range(2)]


@case("dtype")
def small_integers_wrap_around():
    """uint8 arithmetic wraps, and its sum widens."""

    def forward(self, pixels):
        return pixels + 200, -pixels, pixels.sum(), pixels / 255, (pixels * 2).float().mean()

    return module_of(forward), [(torch.randint(256, (6,), dtype=torch.uint8),) for _ in range(2)]


@case("module")
def custom_autograd_function():
    """A straight-through estimator."""

    class Round(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, step):
            ctx.save_for_backward(x)
            return (x / step).round() * step

    class Identity(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x

    model = module_of(lambda self, x: Identity.apply(Round.apply(x, 0.5)) + Identity.apply(x))
    return model, randn_calls((3, 4))


@case("module")
def layers_made_inside_forward():
    """A layer with fresh random weights on each call draws them afresh."""

    def forward(self, x):
        return nn.Softmax(-1)(nn.Linear(4, 4)(x))

    return module_of(forward), randn_calls((3, 4))


@case("module")
def checkpointed_and_functional_calls():
    """`checkpoint` and `functional_call` run the layer, the second with computed weights."""

    def forward(self, x):
        h = torch.utils.checkpoint.checkpoint(self.fc, x, use_reentrant=False)
        return torch.func.functional_call(self.fc, {"weight": x.t() @ x}, (h,))

    return module_of(forward, fc=nn.Linear(4, 4)), randn_calls((3, 4))


@case("module", may_refuse=True)
def packed_sequences():
    """Lengths decide the layout of a packed batch."""

    def forward(self, x, lengths):
        packed = nn.utils.rnn.pack_padded_sequence(x, lengths, enforce_sorted=False)
        return nn.utils.rnn.pad_packed_sequence(self.rnn(packed)[0])[0]

    calls = [(torch.randn(4, 2, 3), torch.tensor(n)) for n in ([4, 2], [4, 2], [1, 3])]
    return module_of(forward, rnn=nn.GRU(3, 2)), calls


@case("random")
def distribution_sampled():
    """`torch.distributions` validates its arguments, and draws."""

    def forward(self, x):
        normal = torch.distributions.Normal(x, x.exp())
        return normal.rsample(), torch.distributions.Categorical(logits=x).sample()

    return module_of(forward), randn_calls((3, 4))
