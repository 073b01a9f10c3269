"""Lower a pretrained sentence encoder for any batch and length, save it, and serve the file."""

import tempfile
from pathlib import Path

import torch
from transformers import AutoModel, AutoTokenizer

from lowering import assert_agrees, load, lower

NAME = "sentence-transformers/all-MiniLM-L6-v2"
QUESTION = ["How can a neural network be made to run faster?"]
ANSWERS = [
    "Compile the model before you serve it.",
    "The ferry leaves at nine, unless the fog has not lifted by then.",
    "Add salt.",
]


class Encoder(torch.nn.Module):
    """The mean of the tokens that are not padding, scaled to length 1."""

    def __init__(self) -> None:
        super().__init__()
        self.bert = AutoModel.from_pretrained(NAME)

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        tokens = self.bert(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
        return torch.nn.functional.normalize((tokens * attention_mask[..., None]).sum(1))


def main() -> None:
    tokenizer, model = AutoTokenizer.from_pretrained(NAME), Encoder().eval()
    question, answers = (
        dict(tokenizer(texts, padding=True, return_token_type_ids=False, return_tensors="pt"))
        for texts in (QUESTION, ANSWERS)
    )
    sizes = {0: torch.export.Dim("batch", max=64), 1: torch.export.Dim("length", min=2, max=512)}
    fast = lower(
        model,
        [],
        sample_kwargs=answers,
        dynamic_shapes=dict.fromkeys(answers, sizes),
        fallback=False,
    )

    with tempfile.TemporaryDirectory() as folder:
        fast.save(Path(folder, "encoder.acc"))
        served = load(Path(folder, "encoder.acc"))  # this needs no transformers
    assert_agrees(model, served, [question, answers], tolerance=1e-4)
    scores = served(**answers) @ served(**question)[0]
    for score, answer in sorted(zip(scores.tolist(), ANSWERS, strict=True), reverse=True):
        print(f"{score:5.2f}  {answer}")


if __name__ == "__main__":
    main()
