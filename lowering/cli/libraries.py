"""The models of torchvision, timm and transformers, with their usual inputs and preprocessing."""

from __future__ import annotations

import contextlib
import difflib
import functools
import importlib
import inspect
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from acc.errors import UsageError
from lowering.cli import media
from lowering.runtime.verify import Call

_SENTENCE = "A compiler must give the answer that the model would have given."
_TOKENS = 32
_SIDE = 224


@dataclass(frozen=True)
class Loaded:
    """A model. It comes with the specs of its usual inputs, with a call, or with neither."""

    model: Any
    specs: Sequence[str] = ()
    call: Call | None = None
    prepare: media.Preprocessing = field(default_factory=media.Preprocessing)


def nearest(name: str, known: Sequence[str]) -> str:
    close = difflib.get_close_matches(name.lower(), known, n=1)
    return f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(known[:20])}"


def _from_torchvision(name: str, is_pretrained: bool) -> Loaded:
    models = importlib.import_module("torchvision.models")
    if name not in models.list_models():
        raise UsageError(
            f"torchvision has no model {name!r}", hint=nearest(name, models.list_models())
        )
    model = models.get_model(name, weights="DEFAULT" if is_pretrained else None)
    weights = models.get_model_weights(name)
    prepare = media.Preprocessing(image=lambda image: [weights.DEFAULT.transforms()(image)[None]])
    return Loaded(model, [f"1x3x{_SIDE}x{_SIDE}"], prepare=prepare)


def _from_timm(name: str, is_pretrained: bool) -> Loaded:
    timm = importlib.import_module("timm")
    if not timm.is_model(name) and ":" not in name:
        raise UsageError(f"timm has no model {name!r}", hint=nearest(name, timm.list_models()))
    model = timm.create_model(name, pretrained=is_pretrained)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    prepare = media.Preprocessing(image=lambda image: [transform(image)[None]])
    return Loaded(
        model, ["x".join(map(str, (1, *model.pretrained_cfg["input_size"])))], None, prepare
    )


def _from_transformers(name: str, is_pretrained: bool) -> Loaded:
    transformers = importlib.import_module("transformers")
    is_a_type = not is_pretrained and name in transformers.CONFIG_MAPPING
    auto = transformers.AutoConfig
    config = auto.for_model(name) if is_a_type else auto.from_pretrained(name)
    config.use_cache = False
    cls = getattr(transformers, (config.architectures or [""])[0], None)
    if is_pretrained:
        model = (cls or transformers.AutoModel).from_pretrained(
            name, config=config, dtype=torch.float32
        )
    else:
        model = cls(config) if cls else transformers.AutoModel.from_config(config)
    processor = Processor(None if is_a_type else name, config)
    usual = _usual_inputs(model, processor)
    return Loaded(model, call=([], usual) if usual else None, prepare=processor.preprocessing())


def _usual_inputs(model: Any, processor: Processor) -> dict[str, Any]:
    """What its processor gives. Text is padded, so that the sample has a mask that matters."""
    config, main = model.config, model.main_input_name
    is_two_towers = hasattr(config, "vision_config") and hasattr(model, "get_text_features")
    found: dict[str, Any] = {}
    if main == "input_ids" or is_two_towers:
        if processor.tokenizer is not None:
            found |= processor.text([_SENTENCE], padding="max_length", max_length=_TOKENS)
        else:
            ids = torch.randint(config.get_text_config().vocab_size, (1, _TOKENS))
            mask = (torch.arange(_TOKENS, device="cpu") < _TOKENS * 3 // 4).long()[None]
            found |= processor.with_decoder({"input_ids": ids, "attention_mask": mask})
    if main == "pixel_values" or is_two_towers:
        if processor.images is not None:
            found |= processor.image(_noise(_SIDE, _SIDE, 3, high=256).astype(np.uint8))
        else:
            vision = getattr(config, "vision_config", config)
            side = np.broadcast_to(getattr(vision, "image_size", _SIDE), 2).tolist()
            found["pixel_values"] = torch.randn(1, getattr(vision, "num_channels", 3), *side)
    if main in ("input_values", "input_features") and processor.features is not None:
        rate = processor.features.sampling_rate
        found |= processor.sound(_noise(rate, high=1).astype(np.float32) - 0.5, rate)
    taken = inspect.signature(model.forward).parameters
    return {key: value for key, value in found.items() if key in taken}


def _noise(*shape: int, high: float) -> Any:
    return np.random.default_rng(0).uniform(0, high, shape)


class Processor:
    """The tokenizer, image processor and feature extractor in a repository or a folder of
    transformers'. Each is loaded when it is first needed, and is None if there is none."""

    def __init__(self, name: str | None, config: Any = None) -> None:
        self._name, self._config = name, config

    def _loaded(self, auto: str) -> Any:
        with contextlib.suppress(OSError, ValueError, TypeError):
            if self._name is not None:
                return getattr(importlib.import_module("transformers"), auto).from_pretrained(
                    self._name
                )
        return None

    @functools.cached_property
    def tokenizer(self) -> Any:
        tokenizer = self._loaded("AutoTokenizer")
        # From a folder that has only a model, transformers makes one that knows no word.
        if tokenizer is None or len(tokenizer) <= len(set(tokenizer.all_special_ids)) + 1:
            return None
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        return tokenizer

    @functools.cached_property
    def images(self) -> Any:
        return self._loaded("AutoImageProcessor")

    @functools.cached_property
    def features(self) -> Any:
        return self._loaded("AutoFeatureExtractor")

    def _required(self, part: Any, what: str) -> Any:
        if part is None:
            hint = "name a repository or a folder that has one, as --processor, or `processor`"
            raise UsageError(f"no {what} was found in {self._name or 'a model type'}", hint=hint)
        return part

    def text(self, sentences: list[str], **options: Any) -> dict[str, Any]:
        tokenizer = self._required(self.tokenizer, "tokenizer")
        positions = getattr(self._config, "max_position_embeddings", None) or sys.maxsize
        most = min(options.pop("max_length", positions), positions, tokenizer.model_max_length)
        options = {"padding": True, "truncation": True, "max_length": most} | options
        return self.with_decoder(tokenizer(sentences, return_tensors="pt", **options))

    def image(self, image: Any) -> dict[str, Any]:
        process = self._required(self.images, "image processor")
        return self.with_decoder(process(images=image, return_tensors="pt"))

    def sound(self, samples: media.Samples, rate: int) -> dict[str, Any]:
        extract = self._required(self.features, "feature extractor")
        if rate != (wanted := extract.sampling_rate):
            samples = media.resampled(samples, rate, wanted)
        return self.with_decoder(extract(samples, sampling_rate=wanted, return_tensors="pt"))

    def with_decoder(self, inputs: Any) -> dict[str, Any]:
        """A decoder is given the encoder's text, or else as many tokens as is usual."""
        if not getattr(self._config, "is_encoder_decoder", False):
            return dict(inputs)
        ids = inputs["input_ids"] if "input_ids" in inputs else torch.arange(_TOKENS)[None]
        return {**inputs, "decoder_input_ids": ids.clone()}

    def preprocessing(self) -> media.Preprocessing:
        return media.Preprocessing(self.image, self.text, self.sound)


def with_processor(loaded: Loaded, name: str) -> Loaded:
    config = loaded.model.config if hasattr(loaded.model, "main_input_name") else None
    return replace(loaded, prepare=Processor(name, config).preprocessing())


LIBRARIES: dict[str, Callable[[str, bool], Loaded]] = {
    "torchvision": _from_torchvision,
    "timm": _from_timm,
    "hf": _from_transformers,
}
