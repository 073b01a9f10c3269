"""Measure shape inference: symbolic sizes over the zoo, and a 7-billion-parameter Llama on meta.

python -m tools.shapes_report [zoo] [times] [llama]
"""

import resource
import sys
import time
import warnings

import torch
import transformers

from acc import acc_tracer
from acc.meta import MetaTensorMode, symbolic_trace
from passes import shape_prop_pass
from passes.shapes import infer_shapes
from tests.support import symbolic_zoo, zoo


def over_the_zoo() -> None:
    checked = sum(symbolic_zoo.check(name) for name in zoo.names())
    print(f"{len(zoo.names())} models: {checked} inferred shapes equal eager's at other sizes")


def times() -> None:
    import torchvision

    batch, length = torch.export.Dim("batch"), torch.export.Dim("length", max=512)
    tokens = torch.ones(2, 16, dtype=torch.long)
    bert = transformers.BertModel(transformers.BertConfig())
    for name, model, inputs, dims in (
        ("ResNet-50", torchvision.models.resnet50(), [torch.randn(2, 3, 224, 224)], {0: batch}),
        ("BERT-base", bert, [tokens, tokens], {0: batch, 1: length}),
    ):
        traced = acc_tracer.trace(model, inputs)
        start = time.perf_counter()
        infer_shapes(traced, [dims] * len(inputs))
        print(f"{name}: {len(traced.graph.nodes)} nodes in {time.perf_counter() - start:.2f} s")


def llama() -> None:
    model_class = transformers.LlamaForCausalLM  # the import is not timed
    start = time.perf_counter()
    with MetaTensorMode():
        model = model_class(transformers.LlamaConfig())
        ids = torch.zeros(1, 2048, dtype=torch.long)
    traced = symbolic_trace(model, {"input_ids": ids}, {"use_cache": False})
    shape_prop_pass(traced, ids)
    seconds = time.perf_counter() - start
    flops = sum(node.meta["info"].flops for node in traced.graph.nodes)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(
        f"Llama, {model.num_parameters() / 1e9:.1f} B parameters, 2048 tokens: "
        f"{flops / 1e12:.1f} TFLOP, in {seconds:.1f} s with a peak of {peak:.2f} GiB"
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    parts = {"llama": llama, "times": times, "zoo": over_the_zoo}
    for part in sys.argv[1:] or parts:
        parts[part]()
