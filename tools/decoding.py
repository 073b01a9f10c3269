"""Measure what generation costs besides its kernels, and how near a token is to its floor.

python -m tools.decoding [--precision int8] [first] [tokens] [memory] [billion]
"""

import argparse
import gc
import itertools
import multiprocessing
import os
import random
import re
import statistics
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
import transformers

from lowering import optimize, stats
from lowering.backends.cpu.runtime.native import NativeProgram
from lowering.runtime.adaptive.stand_in import StandIn
from tools.floors import limits

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def smol() -> Any:
    warnings.simplefilter("ignore")
    transformers.logging.disable_progress_bar()
    return transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32).eval()


def answer(model: Any, length: int, tokens: int) -> None:
    prompt = torch.randint(100, 5000, (1, length))
    options = {"min_new_tokens": tokens, "max_new_tokens": tokens, "do_sample": False}
    model.generate(prompt, attention_mask=torch.ones_like(prompt), pad_token_id=0, **options)


class Token(NamedTuple):
    """The median seconds of one."""

    kernels: float
    ours: float
    whole: float
    weight_bytes: int


def timed(model: Any, length: int, tokens: int = 48) -> Token:
    spans: dict[Any, list[tuple[float, float, Any]]] = {NativeProgram: [], StandIn: []}

    def timing(cls: type, name: str) -> Any:
        method = getattr(cls, name)

        def call(self: Any, *args: Any, **kwargs: Any) -> Any:
            start, result = time.perf_counter(), method(self, *args, **kwargs)
            spans[cls].append((start, time.perf_counter() - start, self))
            return result

        return mock.patch.object(cls, name, call)

    answer(model, length, 3)
    with timing(NativeProgram, "run_at"), timing(StandIn, "__call__"):
        answer(model, length, tokens)
    native, calls = spans.values()
    return Token(
        statistics.median(each[1] for each in native),
        statistics.median(a[1] - b[1] for a, b in zip(calls, native, strict=True)),
        statistics.median(b[0] - a[0] for a, b in itertools.pairwise(calls)),
        native[-1][2].executable.weight_bytes,
    )


def time_to_answer(precision: str, cache: str) -> float:
    os.environ["ACC_CACHE_DIR"] = cache
    model, start = smol(), time.perf_counter()
    answer(optimize(model, precision=precision), 32, 32)
    return time.perf_counter() - start


def first(precision: str) -> None:
    with tempfile.TemporaryDirectory() as cache:
        for state in ("an empty", "a warm"):
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                seconds = pool.apply(time_to_answer, [precision, cache])
            print(f"the first answer, with {state} cache: {seconds:.1f} s", flush=True)


def tokens(precision: str) -> None:
    model, (_, bandwidth) = optimize(smol(), precision=precision), limits(torch.get_num_threads())
    config = model.config
    position = 2 * 4 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    for length in (100, 2000, 100, 2000):
        token = timed(model, length)
        weights, cache = (1e3 * n / bandwidth for n in (token.weight_bytes, position * length))
        print(
            f"a token after {length}: {1e3 * token.whole:.2f} ms, of which kernels take "
            f"{1e3 * token.kernels:.2f} and acc's Python {1e3 * token.ours:.2f}. At "
            f"{bandwidth / 1e9:.0f} GB/s, its weights take {weights:.2f} and its cache {cache:.2f}",
            flush=True,
        )


def resident() -> int:
    gc.collect()
    return int(re.findall(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[0]) // 1000


def memory(precision: str) -> None:
    model = smol()
    answer(model, 32, 4)
    before, model = resident(), optimize(model, precision=precision)
    answer(model, 40, 3)
    packed = timed(model, 32).weight_bytes
    for count in range(1, 201):
        answer(model, random.randint(2, 200), 3)
        if count in (1, 50, 100, 200):
            print(
                f"after {count} more prompts: {stats(model).builds} builds, and "
                f"{resident() - before} MB more than eager, of which {packed / 1e6:.0f} are packed",
                flush=True,
            )


def billion(precision: str) -> None:
    """The shape of Llama 3.2 1B, in int4 whatever is asked."""
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8}
    config = transformers.LlamaConfig(vocab_size=128256, tie_word_embeddings=True, **sizes, **heads)
    model = optimize(transformers.LlamaForCausalLM(config).eval(), precision="int4")
    token, (_, bandwidth) = timed(model, 31, 24), limits(torch.get_num_threads())
    print(
        f"a billion weights in int4: {1e3 * token.whole:.1f} ms a token, for "
        f"{token.weight_bytes / 1e6:.0f} MB, which is "
        f"{token.weight_bytes / token.whole / bandwidth:.0%} of {bandwidth / 1e9:.0f} GB/s"
    )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (first, memory, tokens, billion)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--precision", default="int8")
    args = parser.parse_args()
    for name in args.parts:
        parts[name](args.precision)
