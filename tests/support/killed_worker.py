"""Runs examples/embed_corpus.py's job on a local Ray, and kills its worker in the middle."""

import os
import signal
import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn

from examples.embed_corpus import cluster, embedded
from lowering import lower

KILLED = Path(sys.argv[1], "killed")
TEXTS = [f"row {number:03}" for number in range(200)]


def tokens(texts):
    return {"input": torch.tensor([list(text.encode()) for text in texts])}


def tokens_or_death(texts):
    if TEXTS[120] in texts and not KILLED.exists():
        KILLED.touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return tokens(texts)


model = nn.Sequential(nn.Embedding(128, 8), nn.Flatten(), nn.Linear(56, 16)).eval()
encoder = lower(model, [], sample_kwargs=tokens(TEXTS[:2]), dynamic_shapes=True)
with cluster() as ray:
    assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]
    corpus = ray.data.from_items([{"text": text} for text in TEXTS], override_num_blocks=5)
    rows = embedded(corpus, encoder, tokens_or_death, actors=1).take_all()
rows.sort(key=lambda row: row["text"])
assert KILLED.exists()
assert [row["text"] for row in rows] == TEXTS
found = torch.from_numpy(np.stack([row["embedding"] for row in rows]))
torch.testing.assert_close(found, model(**tokens(TEXTS)))
