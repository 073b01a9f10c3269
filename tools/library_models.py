"""Every torchvision model, a timm model of each family, and the transformers model types."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

Call = tuple[tuple[Any, ...], dict[str, Any]]
Draw = Callable[..., Call]  # of a larger batch, and of sizes that are some steps from the usual
Built = tuple[nn.Module, Draw]
Entry = tuple[str, Callable[[], Built]]
MAX_PARAMETERS = 40e6  # of a transformers model that was asked to be small


def images(*shape: int, count: int = 1) -> Draw:
    def draw(batch: int = 1, steps: int = 0) -> Call:
        sides = (side + 32 * steps for side in shape[-2:])
        return tuple(map(torch.randn, [(batch, *shape[1:-2], *sides)] * count)), {}

    return draw


def photographs(batch: int = 1, steps: int = 0) -> Call:
    return ([torch.rand(3, 128 + 32 * steps, 160) for _ in range(batch)],), {}


def torchvision_models() -> Iterator[Entry]:
    from torchvision import models

    def build(name: str) -> Built:
        builder = models.get_model_builder(name)
        family = builder.__module__.split(".")[2]
        options: dict[str, Any] = {}
        if "weights_backbone" in inspect.signature(builder).parameters:
            options["weights_backbone"] = None
        if family == "detection":
            # Untrained, a detector would find no boxes, and empty results are all equal.
            options["box_score_thresh" if "rcnn" in name else "score_thresh"] = 0.0
            sizes = {} if name.startswith("ssd") else {"min_size": 128, "max_size": 160}
            return builder(**options, **sizes), photographs
        if family == "quantization":
            options["quantize"] = False
        draw = {
            "video": images(1, 3, 16, *[224 if name.startswith(("mvit", "s3d")) else 64] * 2),
            "optical_flow": images(1, 3, 128, 128, count=2),
            "inception": images(1, 3, 299, 299),
        }
        fixed = name.startswith(("vit", "maxvit")) or "inception" in name
        return builder(**options), draw.get(family, images(1, 3, *[224 if fixed else 96] * 2))

    for name in models.list_models():
        yield name, lambda name=name: build(name)


def timm_models() -> Iterator[Entry]:
    import timm

    def build(family: str) -> Built:
        names = timm.list_models(module=family)
        hints = ("test", "atto", "pico", "nano", "xxs", "tiny", "_t", "small", "_s", "18", "b0", "")
        model = timm.create_model(next(n for hint in hints for n in names if hint in n))
        return model, images(1, *model.pretrained_cfg["input_size"])

    for family in timm.list_modules():
        yield family, lambda family=family: build(family)


SMALL = {
    **dict.fromkeys("hidden_size d_model n_embd dim embed_dim embedding_size emb_dim".split(), 64),
    **dict.fromkeys("num_hidden_layers num_layers n_layer n_layers num_decoder_layers".split(), 2),
    **dict.fromkeys(
        "encoder_layers decoder_layers num_key_value_heads num_experts_per_tok".split(), 2
    ),
    **dict.fromkeys("num_attention_heads num_heads n_head n_heads".split(), 4),
    **dict.fromkeys("encoder_attention_heads decoder_attention_heads".split(), 4),
    **dict.fromkeys("num_experts num_local_experts n_routed_experts".split(), 4),
    **dict.fromkeys("intermediate_size d_ff ffn_dim encoder_ffn_dim decoder_ffn_dim".split(), 64),
    **dict.fromkeys("head_dim d_kv moe_intermediate_size".split(), 16),
    **dict.fromkeys("pad_token_id bos_token_id eos_token_id decoder_start_token_id".split(), 1),
    "vocab_size": 256,
}


def transformers_models() -> Iterator[Entry]:
    import transformers.modeling_utils  # now, and not once in each model's process
    from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

    transformers.logging.set_verbosity(transformers.logging.CRITICAL)

    def build(kind: str) -> Built:
        cls = transformers.CONFIG_MAPPING[kind]
        if cls.sub_configs:  # some would fetch a backbone
            raise NotImplementedError("a composite model")
        defaults = cls().to_dict()
        config = cls(**{key: n for key, n in SMALL.items() if isinstance(defaults.get(key), int)})
        with torch.device("meta"):
            size = transformers.AutoModel.from_config(config).num_parameters()
        if size > MAX_PARAMETERS:
            raise NotImplementedError("no small configuration")
        model = transformers.AutoModel.from_config(config)
        return model, lambda batch=1, steps=0: ((), transformers_inputs(model, batch, steps))

    for kind in MODEL_MAPPING_NAMES:
        yield kind, lambda kind=kind: build(kind)


def transformers_inputs(model: Any, batch: int, steps: int) -> dict[str, Any]:
    accepted = inspect.signature(model.forward).parameters
    if model.main_input_name == "pixel_values":
        side = getattr(model.config, "image_size", 64)
        (pixels,), _ = images(1, 3, *([side] * 2 if isinstance(side, int) else side))(batch, steps)
        return {"pixel_values": pixels}
    if model.main_input_name == "input_values":
        return {"input_values": torch.randn(batch + 1, 2000 + 400 * steps)}
    length = 16 + 4 * steps
    lengths = torch.cat([torch.tensor([length]), torch.randint(8, length, (batch,))])
    inputs = {
        "input_ids": torch.randint(3, 30, (batch + 1, length)),
        "attention_mask": (torch.arange(length) < lengths[:, None]).long(),
        "decoder_input_ids": torch.randint(3, 30, (batch + 1, 7 + 2 * steps)),
    }
    return {name: value for name, value in inputs.items() if name in accepted}


LIBRARIES = {
    "torchvision": torchvision_models,
    "timm": timm_models,
    "transformers": transformers_models,
}
