"""Hold the symbolic shapes of a zoo model against the shapes that running it gives."""

import inspect

import torch
from torch import fx

from acc import acc_tracer
from acc.ir import metadata
from passes.shapes import evaluate, infer_shapes, shape_of
from tests.support import zoo

TOKENS = ("input_ids", "attention_mask")


class Shapes(fx.Interpreter):
    def run_node(self, node):
        result = super().run_node(node)
        if isinstance(result, torch.Tensor):
            self.seen[node] = tuple(result.shape)
        return result


def named_inputs(model, name, batch, length):
    args, kwargs = zoo.inputs(name, batch, seed=1)
    named = dict(zip(inspect.signature(model.forward).parameters, args, strict=False)) | kwargs
    if "input_ids" in named:
        named |= {key: named[key].repeat(1, 2)[:, :length] for key in TOKENS}
    return named


def dims(name, value, is_text):
    if isinstance(value, list):
        return [dims(f"{name}{i}", item, is_text) for i, item in enumerate(value)]
    if not isinstance(value, torch.Tensor):
        return None
    first = torch.export.Dim("batch" if len(value) == 2 else name)
    length = {1: torch.export.Dim("length", max=64)} if is_text and name in TOKENS else {}
    return {0: first, **length}


@torch.no_grad()
def check(name):
    """Returns how many shapes were compared."""
    model = zoo.build(name)[0]
    sample = named_inputs(model, name, 2, 16)
    traced = acc_tracer.trace(model, [], sample_kwargs=sample)
    spec = {key: dims(key, value, "input_ids" in sample) for key, value in sample.items()}
    env = infer_shapes(traced, spec)
    compared = 0
    for batch, length in ((3, 11), (5, 23)):
        named = named_inputs(model, name, batch, length)
        run = Shapes(traced)
        run.seen = {}
        run.run(*(named[key] for key in traced.convention.inputs))
        given = [node for node in run.seen if "input_index" in node.meta]
        values = {
            s: n for node in given for s, n in zip(shape_of(node), run.seen[node], strict=True)
        }
        for node, actual in run.seen.items():
            if metadata.is_tensor(node) and not env.depends_on_data(*shape_of(node)):
                inferred = tuple(evaluate(size, values) for size in shape_of(node))
                assert inferred == actual, f"{name}: {node.name} is {actual}, not {shape_of(node)}"
                compared += 1
        unknown = [
            n.name for n in run.seen if metadata.is_tensor(n) and env.depends_on_data(*shape_of(n))
        ]
        assert not unknown, f"{name}: no shape for {unknown[:5]}"
    return compared
