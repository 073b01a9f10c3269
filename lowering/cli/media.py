"""Images, text and sound, and what a model's own preprocessing makes of them."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from acc.errors import UsageError

Prepared = Mapping[str, Any] | Sequence[Any]  # arguments by name, or in order
Samples = np.ndarray[Any, Any]

MAX_SENTENCES = 1024  # in one call


def pixels(image: Any, like: Sequence[int] | None = None) -> Prepared:
    """A batch of one, from 0 to 1, with the channels and the sides of the shape `like`."""
    if like is not None:
        image = image.convert("L" if like[1] == 1 else "RGB").resize((like[3], like[2]))
    return [torch.tensor(np.atleast_3d(image)).permute(2, 0, 1)[None].contiguous() / 255]


def resampled(samples: Samples, rate: int, wanted: int) -> Samples:
    resampled: Samples = _imported("scipy.signal").resample_poly(samples, wanted, rate)
    return resampled.astype(np.float32)


def _no_tokenizer(sentences: list[str]) -> Prepared:
    raise ValueError("the model comes with no tokenizer; name one as --processor, or `processor`")


@dataclass(frozen=True)
class Preprocessing:
    image: Callable[[Any], Prepared] = pixels
    text: Callable[[list[str]], Prepared] = _no_tokenizer
    sound: Callable[[Samples, int], Prepared] = lambda samples, rate: [torch.tensor(samples[None])]


def _imported(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        hint = "pip install 'acc-compiler[media]'"
        raise UsageError(f"this input needs {error.name}", hint=hint) from error


def _image(path: Path, prepare: Preprocessing) -> Prepared:
    with _imported("PIL.Image").open(path) as image:
        upright = _imported("PIL.ImageOps").exif_transpose(image)
        # `convert` would clip deeper pixels to white. Pillow widens a PGM file's 16 bits to 32.
        if upright.mode.startswith("I;16") or (upright.mode, image.format) == ("I", "PPM"):
            upright = _imported("PIL.Image").fromarray((np.array(upright) >> 8).astype(np.uint8))
        elif upright.mode in ("I", "F"):
            raise ValueError("its pixels have 32 bits, and so no known range; save it as .npy")
        return prepare.image(upright.convert("RGB"))


def _text(path: Path, prepare: Preprocessing) -> Prepared:
    """Each line is a sentence, and the file is one padded batch."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError("it is not UTF-8 text; save it as UTF-8") from error
    return sentences([line.strip() for line in text.split("\n") if line.strip()], prepare)


def sentences(lines: list[str], prepare: Preprocessing) -> Prepared:
    if not 0 < len(lines) <= MAX_SENTENCES:
        raise ValueError(f"it has {len(lines)} lines, and a call takes from 1 to {MAX_SENTENCES}")
    return prepare.text(lines)


def _sound(path: Path, prepare: Preprocessing) -> Prepared:
    """One channel, from -1 to 1."""
    rate, samples = _imported("scipy.io.wavfile").read(path)
    if not samples.size:
        raise ValueError("it has no samples")
    if samples.dtype.kind != "f":
        middle = 2 ** (8 * samples.itemsize - 1)
        samples = samples / middle - (samples.dtype.kind == "u")
    return prepare.sound(samples.reshape(len(samples), -1).mean(1, dtype=np.float32), rate)


READERS: dict[str, Callable[[Path, Preprocessing], Prepared]] = {
    **dict.fromkeys(".jpg .jpeg .png .bmp .gif .webp .tif .tiff .ppm .pgm".split(), _image),
    ".txt": _text,
    ".wav": _sound,
}
