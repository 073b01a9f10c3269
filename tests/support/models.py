"""Small models, and a backend with a fault, that tests of lowering share."""

import torch
from torch import nn

from acc import acc_ops
from lowering import Backend
from lowering.backends import reference
from tests.support.hazard_harness import trained

AWKWARD_NAMES = ["*/ x", '"; a', "<script>", "卷积层", "a\\", "{0}%s"]


def image(batch=2):
    return torch.randn(batch, 3, 12, 12)


def small_cnn():
    layers = nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.SiLU(), nn.MaxPool2d(2)
    return trained(nn.Sequential(*layers, nn.Flatten(), nn.Linear(576, 5)))


def awkwardly_named():
    model = nn.Sequential()
    for name in AWKWARD_NAMES:
        model.add_module(name, nn.Sequential(nn.Linear(4, 4), nn.GELU()))
    return model.eval()


planted = Backend("planted", reference.backend.builder, sizes="any")
planted.converters |= reference.backend.converters


@planted.converter(acc_ops.max_pool2d)
def mean_in_place_of_max(builder, *, dilation, **window):
    return builder.proxy(
        builder.graph.call_function(acc_ops.avg_pool2d, kwargs=reference._nodes(window))
    )
