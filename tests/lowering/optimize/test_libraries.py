"""One line added to programs that real libraries run."""

import copy

import peft
import pytest
import torch
import transformers
from torch.testing import assert_close

from lowering import optimize, stats

SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "intermediate_size": 48, "vocab_size": 99}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2}


def generator(kind):
    if kind == "t5":
        sizes = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1, "num_heads": 2}
        config = transformers.T5Config(**sizes, vocab_size=99, decoder_start_token_id=0)
        return transformers.T5ForConditionalGeneration(config).eval()
    config = transformers.MistralConfig(**SMALL, **HEADS, sliding_window=6, pad_token_id=0)
    return transformers.MistralForCausalLM(config).eval()


@pytest.mark.parametrize("kind", ["sliding_window", "t5"])
def test_generate_gives_eagers_tokens(kind):
    eager = generator(kind)
    model = optimize(copy.deepcopy(eager))
    for length, options in [(3, {}), (9, {"do_sample": True}), (5, {})]:
        prompt, tokens = torch.randint(3, 99, (2, length)), []
        for each in (eager, model):
            torch.manual_seed(length)
            mask = torch.ones_like(prompt)
            tokens.append(each.generate(prompt, attention_mask=mask, max_new_tokens=8, **options))
        assert torch.equal(*tokens)
    assert stats(model).eager_calls == 0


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
