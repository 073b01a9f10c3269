"""Real model families, traced at one batch size and called at others."""

import pytest
import torch

from acc import acc_tracer, acc_utils
from acc.ir import structure
from tests.support import zoo

SAMPLE = [
    "torchvision/resnet18",
    "torchvision/mobilenet_v3_small",
    "hf/bert",
    "hf/llama",
    "hf/t5",
    "hf/segformer",
    "hf/whisper",
    "nn/transformer_encoder",
    "nn/lstm",
    "nn/dlrm",
]


@pytest.mark.parametrize("name", SAMPLE)
@torch.no_grad()
def test_model_becomes_acc_ops_and_serves_other_batch_sizes(name):
    model, args, kwargs = zoo.build(name)
    traced = acc_tracer.trace(model, args, sample_kwargs=kwargs)
    calls = [node for node in traced.graph.nodes if node.op.startswith("call_")]
    assert all(acc_utils.is_acc_op(node) and not node.args for node in calls)
    for batch in (3, 1):
        args, kwargs = zoo.inputs(name, batch, seed=1)
        actual, expected = traced(*args, **kwargs), model(*args, **kwargs)
        assert type(actual) is type(expected)
        torch.testing.assert_close(
            structure.tensors_in(actual), structure.tensors_in(expected), rtol=1e-4, atol=1e-4
        )


@torch.no_grad()
def test_resnet_is_bit_equal_to_eager():
    model, args, _ = zoo.build("torchvision/resnet18")
    (image,), _ = zoo.inputs("torchvision/resnet18", seed=1)
    assert torch.equal(acc_tracer.trace(model, args)(image), model(image))


@torch.no_grad()
def test_one_graph_decodes_with_a_growing_key_value_cache():
    model, _, _ = zoo.build("hf/llama")
    prompt, *steps = torch.randint(3, zoo.VOCAB, (2, 8)).split([5, 1, 1, 1], 1)
    prefill = acc_tracer.trace(model, [prompt], sample_kwargs={"use_cache": True})
    ours, theirs = (run(prompt, use_cache=True).past_key_values for run in (prefill, model))
    decode = acc_tracer.trace(model, [steps[0]], sample_kwargs={"past_key_values": ours})
    assert ours.get_seq_length() == 5
    for tokens in steps:
        actual = decode(tokens, past_key_values=ours)
        torch.testing.assert_close(actual.logits, model(tokens, past_key_values=theirs).logits)
        assert actual.past_key_values is ours
    torch.testing.assert_close(structure.tensors_in(ours), structure.tensors_in(theirs))
