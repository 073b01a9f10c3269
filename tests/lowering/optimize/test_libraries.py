"""One line added to programs that real libraries run."""

import copy

import peft
import torch
import transformers
from torch.testing import assert_close

from lowering import optimize, stats

SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "intermediate_size": 48, "vocab_size": 99}


def test_adapters_may_be_switched_disabled_and_merged(tmp_path):
    def lora(rank):
        return peft.LoraConfig(r=rank, target_modules=["value"], init_lora_weights=False)

    base = transformers.BertModel(transformers.BertConfig(**SMALL, num_attention_heads=2))
    eager = peft.get_peft_model(base, lora(4), adapter_name="first")
    eager.add_adapter("second", lora(2))
    model, x = optimize(copy.deepcopy(eager.eval())), torch.randint(99, (2, 5))
    steps = [
        lambda m: m.set_adapter("second"),
        lambda m: m.set_adapter("first"),
        lambda m: m.merge_adapter(),
        lambda m: m.unmerge_adapter(),
        lambda m: m.base_model.disable_adapter_layers(),
        lambda m: m.base_model.enable_adapter_layers(),
    ]
    for step in steps * 2:
        step(eager), step(model)
        assert_close(model(x)[0], eager(x)[0], rtol=1e-4, atol=1e-4)
    assert (stats(model).builds, stats(model).eager_calls) == (4, 0)

    unloaded = model.merge_and_unload()
    assert_close(unloaded(x)[0], eager(x)[0], rtol=1e-4, atol=1e-4)
    unloaded.save_pretrained(tmp_path)
    assert_close(transformers.BertModel.from_pretrained(tmp_path)(x)[0], unloaded(x)[0])
