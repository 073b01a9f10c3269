"""Programs that remember something from one call to the next."""

import collections
import functools
import types

import numpy as np
import torch
from torch import nn

from tests.support.hazard_harness import case, module_of, randn_calls, sized_calls

STEP = 0
TABLES = {}


@case("state")
def hidden_state_in_a_plain_attribute():
    """A tensor that is no buffer is carried over too, also inside a tuple."""

    def forward(self, x):
        self.state = self.cell(x, self.state)
        return self.state[0] * 2

    state = (torch.zeros(2, 3), torch.zeros(2, 3))
    return module_of(forward, cell=nn.LSTMCell(4, 3), state=state), randn_calls((2, 4), n=3)


@case("state", may_refuse=True)
def previous_input_starts_as_none():
    """The first call's branch is not taken again."""

    def forward(self, x):
        change = x if self.previous is None else x - self.previous
        self.previous = x.clone()
        return change * 2

    return module_of(forward, previous=None), randn_calls((4,), n=3)


@case("state", may_refuse=True)
def cache_grows_by_cat():
    """A cache that gets longer on each call."""

    def forward(self, x):
        self.keys = torch.cat([self.keys, x])
        return self.keys.mean(0)

    return module_of(forward, keys=torch.zeros(0, 4)), randn_calls((1, 4), n=3)


@case("state", may_refuse=True)
def sliding_window_in_a_deque():
    """A bounded history of inputs."""

    def forward(self, x):
        self.window.append(x * 1)
        return torch.stack(list(self.window)).mean(0)

    window = collections.deque([torch.zeros(4), torch.zeros(4)], maxlen=2)
    return module_of(forward, window=window), randn_calls((4,), n=4)


@case("state")
def table_built_on_first_use():
    """A lazy cache does not make the second call an error."""

    def forward(self, x):
        if not hasattr(self, "table"):
            self.table = torch.arange(4.0).cos()
        return x * self.table

    return module_of(forward), randn_calls((3, 4), n=3)


@case("state", may_refuse=True)
def table_built_for_the_first_size():
    """A cache that eager keeps from the first size is not rebuilt for the next."""

    def forward(self, x):
        if self.table is None:
            self.table = torch.linspace(0, 1, len(x))
        return x * self.table[: len(x)]

    return module_of(forward, table=None), sized_calls((5,), (5,), (3,))


@case("state", may_refuse=True)
def scale_taken_from_the_first_batch():
    """Data-dependent initialization happens once, on the real first call."""

    def forward(self, x):
        if not self.ready:
            self.scale.data.copy_(1 / x.std(0))
            self.ready = True
        return x * self.scale

    return module_of(forward, scale=nn.Parameter(torch.ones(4)), ready=False), randn_calls((5, 4))


@case("state")
def calls_counted_but_never_read():
    """A statistic does not make the second call an error."""

    def forward(self, x):
        self.calls += 1
        return x.relu()

    return module_of(forward, calls=0), randn_calls((4,), n=3)


@case("state", may_refuse=True)
def counter_matters_only_later():
    """Two equal calls do not prove that the third is equal."""

    def forward(self, x):
        self.calls += 1
        return x * 2 if self.calls > 2 else x + 1

    return module_of(forward, calls=0), randn_calls((4,), n=4)


@case("state", may_refuse=True)
def flag_toggles():
    """State with a period of two."""

    def forward(self, x):
        self.odd = not self.odd
        return -x if self.odd else x * 1

    return module_of(forward, odd=False), randn_calls((4,), n=3)


@case("state", may_refuse=True)
def running_maximum_as_a_float():
    """A Python number that is computed from the inputs."""

    def forward(self, x):
        self.peak = max(self.peak, x.abs().max().item())
        return x / self.peak

    return module_of(forward, peak=0.0), [(torch.rand(4) * top,) for top in (10, 1, 100)]


@case("state", may_refuse=True)
def counter_in_a_global():
    """A global that `forward` writes."""
    global STEP
    STEP = 0

    def forward(self, x, reset):
        global STEP
        STEP = 0 if reset.item() else STEP + 1
        return x + STEP

    return module_of(forward), [(torch.randn(4), torch.tensor(n == 0)) for n in range(3)]


@case("state", may_refuse=True)
def counter_in_a_closure():
    """A `nonlocal` that a helper writes."""
    count = 0

    def tick():
        nonlocal count
        count += 1
        return count

    return module_of(lambda self, x: x * tick()), randn_calls((4,), n=3)


@case("state", may_refuse=True)
def counter_in_another_python_module():
    """State behind `import helpers`."""
    helpers = types.ModuleType("helpers")
    exec("count = 0\ndef tick():\n global count\n count += 1\n return count", vars(helpers))
    return module_of(lambda self, x: x * helpers.tick()), randn_calls((4,), n=3)


@case("state", may_refuse=True)
def counter_on_a_function():
    """A function's attribute as a static variable."""

    def tick():
        tick.count += 1
        return tick.count

    tick.count = 0
    return module_of(lambda self, x: x * tick()), randn_calls((4,), n=3)


@case("state", may_refuse=True)
def counter_on_the_class():
    """A class attribute that all instances share."""

    class M(nn.Module):
        count = 0

        def forward(self, x):
            type(self).count += 1
            return x * self.count

    return M().eval(), randn_calls((4,), n=3)


@case("state", may_refuse=True)
def counter_in_a_keyword_default():
    """A mutable default argument as a static variable."""

    def tick(*, seen=[]):  # noqa: B006
        seen.append(None)
        return len(seen)

    return module_of(lambda self, x: x * tick()), randn_calls((4,), n=3)


@case("state", may_refuse=True)
def counter_behind_a_partial():
    """State that only a `functools.partial` holds."""

    def tick(counts):
        counts["calls"] += 1
        return counts["calls"]

    model = module_of(
        lambda self, x: x * self.tick(), tick=functools.partial(tick, collections.Counter())
    )
    return model, randn_calls((4,), n=3)


@case("state", may_refuse=True)
def counter_in_a_numpy_array():
    """An array that is changed in place."""

    def forward(self, x):
        self.counts[0] += 1
        return x * float(self.counts[0])

    return module_of(forward, counts=np.zeros(2)), randn_calls((4,), n=3)


@case("state", may_refuse=True)
def state_in_a_helper_object():
    """A plain object with methods, which a dynamic lookup reaches."""

    class Average:
        def __init__(self):
            self.total, self.count = torch.zeros(4), 0

        def update(self, x):
            self.total += x
            self.count += 1
            return self.total / self.count

    model = module_of(lambda self, x: self.meters["mean"].update(x), meters={"mean": Average()})
    return model, randn_calls((4,), n=3)


@case("state", may_refuse=True)
def masks_cached_by_size():
    """`lru_cache` and a global dict, keyed by a size."""
    TABLES.clear()

    @functools.lru_cache
    def causal(n):
        return torch.ones(n, n).tril()

    def forward(self, x):
        if (n := len(x)) not in TABLES:
            TABLES[n] = torch.arange(n)
        return causal(n) @ x + TABLES[n]

    return module_of(forward), sized_calls((3,), (3,), (5,))


@case("state")
def parameter_clamped_in_forward():
    """A weight that each call shrinks is not shrunk by tracing."""

    def forward(self, x):
        with torch.no_grad():
            self.fc.weight.mul_(0.5)
        self.fc.bias.data = self.fc.bias.data + 1
        return self.fc(x)

    return module_of(forward, fc=nn.Linear(4, 4)), randn_calls((2, 4), n=3)


@case("state")
def batch_norm_left_in_training_mode():
    """A layer that the user switched back on keeps updating its statistics."""
    model = module_of(lambda self, x: self.norm(x) + self.norm.running_mean, norm=nn.BatchNorm1d(4))
    model.norm.train()
    return model, randn_calls((5, 4), n=3)


@case("state")
def features_passed_through_a_hook():
    """A hook stores an activation, and `forward` reads it back."""
    seen = {}

    def forward(self, x):
        return self.body(x) + seen["hidden"]

    model = module_of(forward, body=nn.Sequential(nn.Linear(4, 4), nn.Tanh()))
    model.body[0].register_forward_hook(lambda _, args, out: seen.update(hidden=out))
    return model, randn_calls((2, 4), n=3)


@case("state")
def list_reset_on_each_call():
    """A scratch list on the module."""

    def forward(self, x):
        self.skips.clear()
        for _ in range(2):
            self.skips.append(x := x.sin())
        return x + self.skips[0]

    return module_of(forward, skips=[]), randn_calls((4,), n=3)


@case("state")
def buffers_swapped():
    """Two buffers change places on each call."""

    def forward(self, x):
        self.front, self.back = self.back, self.front
        self.front.add_(x)
        return self.front - 2 * self.back

    model = module_of(forward, front=nn.Buffer(torch.zeros(4)), back=nn.Buffer(torch.ones(4)))
    return model, randn_calls((4,), n=4)


@case("random")
def generator_kept_by_the_model():
    """A `torch.Generator` moves on from call to call, and tracing does not move it."""

    def forward(self, x):
        return x + torch.randn(x.shape, generator=self.generator)

    generator = torch.Generator(torch.get_default_device()).manual_seed(5)
    return module_of(forward, generator=generator), randn_calls((4,), n=3)


@case("random")
def seeded_inside_forward():
    """A seed set by the model gives the same noise on each call."""

    def forward(self, x):
        local = torch.Generator(x.device).manual_seed(3)
        torch.manual_seed(7)
        return x + torch.rand(4) + torch.rand(4, generator=local)

    return module_of(forward), randn_calls((4,), n=3)
