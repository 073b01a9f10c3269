"""Embed a corpus with Ray Data: `python examples/embed_corpus.py lines.txt folder/`.

Each actor unpickles the lowered encoder, and builds it for its own processor. It needs neither the
model's source nor a shared disk. If one dies, Ray starts another and runs its batches again.
With `RAY_ADDRESS` set, that cluster does the work; otherwise one on this machine.
"""

import argparse
import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch

from lowering import LoweredModule, lower

Tokenize = Callable[[list[str]], dict[str, torch.Tensor]]
BATCH, LENGTH = 32, 256


class Embedder:
    def __init__(self, encoder: LoweredModule, tokenize: Tokenize) -> None:
        self.encoder, self.tokenize = encoder, tokenize

    def __call__(self, batch: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        return batch | {"embedding": self.encoder(**self.tokenize(list(batch["text"]))).numpy()}


def embedded(corpus: Any, encoder: LoweredModule, tokenize: Tokenize, actors: int) -> Any:
    """A dataset with a column "text", and now one of embeddings. Its rows may change places."""
    import ray

    return corpus.map_batches(
        Embedder,
        fn_constructor_args=(encoder, tokenize),
        batch_size=BATCH,
        compute=ray.data.ActorPoolStrategy(size=actors),
        num_cpus=1,
    )


@contextlib.contextmanager
def cluster() -> Iterator[Any]:
    """Yields the module `ray`. A local cluster talks to nothing but 127.0.0.1."""
    with tempfile.TemporaryDirectory() as home:
        if "RAY_ADDRESS" in os.environ:
            settings, options = {}, {}
        else:
            # Without this file, Ray asks the clouds' metadata services where it is running.
            Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
            settings = {
                "HOME": home,
                "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME", str(Path.home() / ".cache")),
                "RAY_USAGE_STATS_ENABLED": "0",
                "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this means loopback
            }
            cpus = (os.cpu_count() or 1) + 1  # actors hold theirs, and reading needs one
            options = {"address": "local", "include_dashboard": False, "num_cpus": cpus}
        with mock.patch.dict(os.environ, settings):
            import ray  # which reads them

            with ray.init(**options):
                yield ray


def main() -> None:
    from sentence_encoder import NAME, Encoder
    from transformers import AutoTokenizer

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=os.path.abspath, help="a text file, or a folder of them")
    parser.add_argument("output", type=os.path.abspath, help="a folder for Parquet files")
    parser.add_argument("--actors", type=int, default=os.cpu_count())
    arguments = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(NAME).backend_tokenizer
    tokenizer.enable_padding()
    tokenizer.enable_truncation(LENGTH)

    def tokenize(texts: list[str]) -> dict[str, torch.Tensor]:
        rows = tokenizer.encode_batch(texts)
        return {
            "input_ids": torch.tensor([row.ids for row in rows]),
            "attention_mask": torch.tensor([row.attention_mask for row in rows]),
        }

    sample = tokenize(["A sample.", "Another, which is longer."])
    encoder = lower(Encoder(), [], sample_kwargs=sample, dynamic_shapes=True)
    with cluster() as ray:
        corpus = ray.data.read_text(arguments.corpus, encoding="utf-8-sig")
        embedded(corpus, encoder, tokenize, arguments.actors).write_parquet(arguments.output)


if __name__ == "__main__":
    main()
