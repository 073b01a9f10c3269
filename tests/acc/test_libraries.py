"""Programs from the libraries that sit on top of transformers, small and with random weights."""

import contextlib

import peft
import pytest
import torch
import transformers

from acc import acc_tracer
from tests.support.tracing import assert_like_eager


def bert():
    config = transformers.BertConfig(hidden_size=24, num_hidden_layers=1, intermediate_size=8)
    return transformers.BertModel(config)


def gpt2():
    return transformers.GPT2Model(transformers.GPT2Config(n_embd=24, n_layer=1, use_cache=False))


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("state", ["one", "two", "merged", "disabled"])
@pytest.mark.parametrize(("base", "layer"), [(bert, "query"), (gpt2, "c_attn")])
def test_lora(base, layer, state):
    def config():
        return peft.LoraConfig(target_modules=[layer], init_lora_weights=False)

    model = peft.get_peft_model(base(), config())
    if state == "two":
        model.add_adapter("other", config())
        model.base_model.set_adapter(["default", "other"])
    elif state == "merged":
        model.merge_adapter()
    with model.disable_adapter() if state == "disabled" else contextlib.nullcontext():
        traced = acc_tracer.trace(model.eval(), torch.randint(99, (2, 6)))
        assert_like_eager(traced, model, torch.randint(99, (3, 4)))
    assert isinstance(transformers.activations.ACT2FN["gelu"], torch.nn.Module)
