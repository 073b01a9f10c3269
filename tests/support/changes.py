"""A small model, and the ways in which programs change one."""

import copy

import torch
from torch import nn
from torch.nn.utils import parametrizations, prune


class Settings:
    def __init__(self):
        self.gain, self.steps = 1.0, ["tanh"]


class Net(nn.Module):
    offset = 0.0

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(40, 16)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(16, 16), nn.Dropout()) for _ in "ab")
        self.norm = nn.BatchNorm1d(16)
        self.head = nn.Linear(16, 40, bias=False)
        self.head.weight = self.embed.weight
        self.settings, self.scale, self.unread = Settings(), 2, 0
        self.eval()

    def forward(self, ids):
        x = self.embed(ids)
        for block in self.blocks:
            x = x + block(x) * self.scale
        for step in self.settings.steps:
            x = getattr(x, step)()
        x = self.norm(x.mean(1)) * self.settings.gain
        return self.head(x) + self.offset + getattr(self, "shift", 0)


def ids(batch=3, length=5):
    return torch.randint(40, (batch, length))


def first(model):
    return model.blocks[0][0]


def shifted(model):
    return {k: v + 0.1 if v.is_floating_point() else v for k, v in model.state_dict().items()}


def _fused_step(model):
    weight = first(model).weight if first(model).weight.is_leaf else model.norm.weight
    weight.grad = torch.zeros_like(weight)
    weight.grad[3:5] = 1
    torch.optim.SGD([weight], 0.5, fused=True).step()
    weight.grad = None


def _in_inference_mode(model):
    with torch.inference_mode():
        model.norm.running_mean[3:5] += 1


def _train_a_step(model):
    with torch.enable_grad():
        model.train()(ids(4)).square().mean().backward()
    torch.optim.SGD(model.parameters(), 0.01).step()
    model.zero_grad()
    model.eval()


def _assign(model):
    model.load_state_dict(shifted(model), assign=True)
    model.head.weight = model.embed.weight


def _transpose(model):
    layer = model.blocks[1][0]
    layer.weight.data = layer.weight.data.t()


def _once(change):
    return lambda model: (
        change(model)
        if type(first(model)) is nn.Linear and "weight" in dict(first(model).named_parameters())
        else None
    )


WEIGHT_CHANGES = {
    "load_state_dict": lambda m: m.load_state_dict(shifted(m)),
    "load_and_assign": _assign,
    "rows_through_data": lambda m: m.embed.weight.data[3:30].mul_(0.5),
    "rows_through_numpy": lambda m: m.blocks[1][0].weight.detach().numpy()[3:5].fill(0.25),
    "new_data": lambda m: setattr(m.norm.weight, "data", m.norm.weight.data + 1),
    "transposed_data": _transpose,
    "swapped": lambda m: torch.utils.swap_tensors(m.norm.bias, nn.Parameter(m.norm.bias + 1)),
    "new_parameter": lambda m: setattr(m.norm, "bias", nn.Parameter(m.norm.bias + 1)),
    "new_buffer": lambda m: setattr(m.norm, "running_var", m.norm.running_var * 2),
    "fused_step": _fused_step,
    "in_inference_mode": _in_inference_mode,
    "training": _train_a_step,
    "shared_memory": lambda m: m.share_memory().norm.bias.data.add_(1),
}

# Each with what the warning of a lowered module names.
OTHER_CHANGES = {
    "attribute": (lambda m: setattr(m, "scale", m.scale + 1), "self.scale"),
    "new_attribute": (lambda m: setattr(m, "shift", 3), "self.shift"),
    "over_a_class_attribute": (lambda m: setattr(m, "offset", m.offset + 1), "self.offset"),
    "nested_attribute": (lambda m: setattr(m.settings, "gain", m.settings.gain / 2), "settings"),
    "list_in_place": (lambda m: m.settings.steps.append("sin"), "self.settings"),
    "layer": (lambda m: m.blocks[1].__setitem__(0, nn.Linear(16, 16).eval()), "self.blocks.1"),
    "one_more_layer": (lambda m: m.blocks.append(copy.deepcopy(m.blocks[1])), "self.blocks"),
    "hook": (
        lambda m: m.norm.register_forward_hook(lambda _, __, out: out * 0.5),
        "a hook on self.norm",
    ),
    "instance_forward": (lambda m: setattr(m.blocks[0][1], "forward", torch.cos), "forward"),
    "untied": (lambda m: setattr(m.head, "weight", nn.Parameter(m.head.weight * 2)), "weight"),
    "pruned": (_once(lambda m: prune.l1_unstructured(first(m), "weight", 0.5)), "self.blocks.0"),
    "parametrized": (_once(lambda m: parametrizations.orthogonal(first(m)).eval()), "blocks.0"),
}
