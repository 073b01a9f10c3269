"""Small generating models of each family, and the ways in which `generate` is called.

python -m tests.support.generation [all | FAMILY,...] [WAY,...]
"""

import copy
import sys
import time

import torch
import transformers as hf

from lowering import optimize, stats

VOCABULARY = 99
TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "initializer_range": 0.2, **TOKENS}
DECODER = {**SMALL, "intermediate_size": 48, "num_attention_heads": 4}
GROUPED = {**DECODER, "num_key_value_heads": 2}
PAIR = {
    **{f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in
       {"layers": 1, "attention_heads": 2, "ffn_dim": 48}.items()},
    "d_model": 32, "decoder_start_token_id": 1, "init_std": 0.2, **TOKENS,
}  # fmt: skip
FAMILIES = {
    "llama": lambda: hf.LlamaConfig(**GROUPED),
    "qwen2": lambda: hf.Qwen2Config(**GROUPED),
    "gemma2": lambda: hf.Gemma2Config(**GROUPED, head_dim=8, sliding_window=6),
    "gpt2": lambda: hf.GPT2Config(n_embd=32, n_layer=2, n_head=4, initializer_range=0.2, **TOKENS),
    "gpt_neox": lambda: hf.GPTNeoXConfig(**DECODER),
    "mixtral": lambda: hf.MixtralConfig(**GROUPED, num_local_experts=4),
    "mamba": lambda: hf.MambaConfig(**SMALL, state_size=4),
    "t5": lambda: hf.T5Config(
        d_model=32, d_kv=8, d_ff=48, num_layers=1, num_heads=2, decoder_start_token_id=0, **TOKENS
    ),
    "bart": lambda: hf.BartConfig(**PAIR),
    "whisper": lambda: hf.WhisperConfig(
        **PAIR, num_mel_bins=8, max_source_positions=20, begin_suppress_tokens=None
    ),
}
WAYS = {
    "greedy": {},
    "sampling": {"do_sample": True},
    "beams": {"num_beams": 3},
    "padded": {},
    "static": {"cache_implementation": "static"},
}


def model_of(family):
    config = FAMILIES[family]()
    pair = hf.AutoModelForSpeechSeq2Seq if family == "whisper" else hf.AutoModelForSeq2SeqLM
    kind = pair if config.is_encoder_decoder else hf.AutoModelForCausalLM
    return kind.from_config(config).eval()


def generated(model, way, length):
    torch.manual_seed(length)
    batch = 3 if way == "padded" else 1
    prompt = torch.randint(3, VOCABULARY, (batch, length))
    options = {"attention_mask": (torch.arange(length) >= torch.arange(batch)[:, None]).long()}
    if model.main_input_name == "input_features":
        prompt, options = torch.randn(batch, 8, 40), {"force_unique_generate_call": True}
    return model.generate(prompt, min_new_tokens=8, max_new_tokens=8, **options, **WAYS[way])


def builds_after(eager, model, way, lengths):
    """The count after each prompt, whose tokens must be eager's."""
    counts = []
    for length in lengths:
        assert torch.equal(generated(model, way, length), generated(eager, way, length))
        counts.append(stats(model).builds)
    return counts


def is_all_native(model):
    reports = (report for each in stats(model).modules for report in each.reports)
    return stats(model).eager_calls == 0 and not any(report.fallbacks for report in reports)


def main(families="all", ways="greedy,sampling,beams,padded"):
    hf.logging.set_verbosity_error()
    for family in FAMILIES if families == "all" else families.split(","):
        torch.manual_seed(0)
        eager, start = model_of(family), time.perf_counter()
        model = optimize(copy.deepcopy(eager))
        counts = {way: builds_after(eager, model, way, (4, 9, 5, 12)) for way in ways.split(",")}
        where = "native" if is_all_native(model) else f"NOT ALL NATIVE\n{stats(model)}\n"
        print(f"{family}: eager's tokens in {time.perf_counter() - start:.0f} s, {where}", counts)


if __name__ == "__main__":
    main(*sys.argv[1:])
