"""Writes that must, or must not, be seen through another name."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

from tests.support.hazard_harness import case, module_of, randn_calls, sized_calls


@case("alias")
def writes_to_chunks_and_rows():
    """The parts from chunk, split and iteration are views."""

    def forward(self, x):
        h = x + 1
        left, right = h.chunk(2, -1)
        left.mul_(right)
        h.split([1, 2])[1].neg_()
        for row in h:
            row -= row.max()
        return h

    return module_of(forward), randn_calls((3, 4))


@case("alias")
def write_through_data_and_detach():
    """`.data` and `detach` share memory."""

    def forward(self, x):
        h = x * 2
        h.data.add_(1)
        h.detach()[0].zero_()
        h.data[:, 0] *= 3
        return h

    return module_of(forward), randn_calls((3, 4))


@case("alias")
def data_assigned():
    """Assigning to `.data` moves one tensor, and leaves its old views behind."""

    def forward(self, x):
        h = x * 2
        row = h[0]
        h.data = x.cos()
        return h + 1, row + 1

    return module_of(forward), randn_calls((3, 4))


@case("alias")
def cast_that_does_nothing_is_an_alias():
    """`float()` of a float tensor is that tensor, and `double()` is a copy."""

    def forward(self, x):
        h = x.sin()
        h.float().add_(1)
        h.double().add_(10)
        h.to(h.device).type_as(x).mul_(2)
        return h

    return module_of(forward), randn_calls((3, 4))


@case("alias", may_refuse=True)
def reshape_copies_on_a_later_call():
    """Whether a write passes through `reshape` and `contiguous` depends on the strides."""

    def forward(self, x):
        x.reshape(-1).add_(1)
        x.contiguous().mul_(2)
        return x + 0

    return module_of(forward), [(torch.randn(3, 3),), (torch.randn(3, 3).t(),)]


@case("alias")
def eval_dropout_is_an_alias():
    """Dropout that is off returns its input, so a write to its result is a write to both."""

    def forward(self, x):
        h = x.exp()
        self.drop(h).sub_(1)
        return h

    return module_of(forward, drop=nn.Dropout()), randn_calls((3, 4))


@case("alias")
def indexing_by_list_copies():
    """A write to `h[[0]]` is lost, while `h[[0]] += 1` and `h[mask] *= 2` land."""

    def forward(self, x):
        h = x.clone()
        h[[0, 1]].add_(100)
        h[[0, 0, 2]] += 1
        h[h > 0] *= 2
        h[torch.tensor(1)].sub_(5)
        return h

    return module_of(forward), randn_calls((3, 4))


@case("alias")
def swap_by_tuple_assignment():
    """The right side holds views, so the second assignment reads what the first wrote."""

    def forward(self, x):
        h = x.clone()
        h[:, 0], h[:, 1] = h[:, 1], h[:, 0]
        h[[0, 2]] = h[[2, 0]]
        return h

    return module_of(forward), randn_calls((3, 4))


@case("alias")
def out_arguments():
    """`out=` writes to a view, to an operand and to an empty tensor."""

    def forward(self, x):
        h, grown = x.clone(), torch.empty(0)
        torch.mul(x[1], 2, out=h[0])
        torch.sigmoid(h, out=h)
        torch.cat([h, x], out=grown)
        return h, grown

    return module_of(forward), randn_calls((3, 4))


@case("alias")
def shape_changed_in_place():
    """`unsqueeze_` and `t_` change one tensor's shape, and its views keep theirs."""

    def forward(self, x):
        h = x * 2
        view = h[:]
        h.t_().unsqueeze_(0)
        view += 1
        return h * h.shape[1], view * 1

    return module_of(forward), randn_calls((3, 4))


@case("alias")
def diagonal_and_expanded_views():
    """A write to a diagonal, or to the base of an expanded tensor, shows in the other."""

    def forward(self, x):
        h, base = x @ x.t(), x[0].clone()
        wide = base.expand(2, -1)
        h.diagonal().zero_()
        base.add_(1)
        return h, wide * 2

    return module_of(forward), randn_calls((3, 4))


@case("alias")
def in_place_keeps_the_dtype():
    """The result of `half += float` is half, and `ints[:] = floats` truncates."""

    def forward(self, x):
        low, whole = x.half(), torch.zeros(x.shape, dtype=torch.long)
        low += x * 3
        whole[:] = x * 5
        whole[0] = 2.7
        return low, whole

    return module_of(forward), [(x.mul(4).round() / 4,) for (x,) in randn_calls((3, 4))]


@case("alias")
def deep_copy_of_a_list_of_results():
    """`copy.deepcopy` gives fresh memory."""

    def forward(self, x):
        h = x + 1
        copy.deepcopy([h])[0].zero_()
        return h

    return module_of(forward), randn_calls((3, 4))


@case("alias")
def literal_tensor_written_in_place():
    """`torch.tensor([...])` is new on each call."""

    def forward(self, x):
        total, legacy = torch.tensor([1.0, 2.0]), torch.Tensor([3.0, 4.0])
        total += x
        legacy *= x.cpu()
        return total, legacy

    return module_of(forward), randn_calls((2,), n=3)


@case("input-mutation")
def activation_writes_to_the_input():
    """`inplace=True` reaches the caller's tensor, also where the op is decomposed."""

    def forward(self, x, y, z):
        return F.hardswish(x, inplace=True) + F.relu6(y, True) + F.threshold(z, 0.1, 5.0, True)

    return module_of(forward), randn_calls((3, 4), (3, 4), (3, 4))


@case("input-mutation")
def list_and_dict_arguments_changed():
    """The caller sees appended items, new keys and popped keys."""

    def forward(self, features, options):
        features.append(features[-1] * 2)
        options["total"] = sum(features) + options.pop("bias")
        return features[0].relu()

    return module_of(forward), [([torch.randn(3)], {"bias": torch.randn(3)}) for _ in range(2)]


@case("alias", may_refuse=True)
def same_tensor_on_a_later_call():
    """`key is query` is not fixed to what the sample had."""

    def forward(self, query, key):
        scores = query @ key.t()
        return scores.tril() if key is query else scores

    x = torch.randn(3, 4)
    return module_of(forward), [*randn_calls((3, 4), (3, 4)), (x, x)]


@case("alias", may_refuse=True)
def same_tensor_in_the_sample_only():
    """`key is query` holds while tracing if it holds for the sample."""

    def forward(self, query, key):
        scores = query @ key.t()
        return scores if key is not query else scores.tril()

    x, y = torch.randn(2, 3, 4)
    return module_of(forward), [(x, x), (y, y), *randn_calls((3, 4), (3, 4))]


@case("alias")
def default_argument_compared_by_identity():
    """Cross-attention that falls back on self-attention."""

    def forward(self, x, context=None):
        context = x if context is None else context
        return x * 2 if context is x else x + context

    return module_of(forward), randn_calls((3, 4))


@case("alias", may_refuse=True)
def copy_only_if_the_cast_did_not():
    """A cast that does nothing returns the very same object."""

    def forward(self, x):
        h = x.float().contiguous()
        if h is x:
            h = h.clone()
        return h.add_(1)

    return module_of(forward), [*sized_calls((3, 3), (3, 3)), (torch.randn(3, 3).t(),)]


@case("alias")
def attribute_set_on_a_tensor():
    """Python attributes ride along on a tensor."""

    def forward(self, x):
        h = x.to(torch.float32) * 2
        h.gain = 3
        return h.contiguous() * getattr(h.contiguous(), "gain", 1)

    return module_of(forward), randn_calls((3, 4))
