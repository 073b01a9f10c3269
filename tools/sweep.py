"""Trace every torchvision model, a timm model per family and the transformers model types.

    python tools/sweep.py [torchvision] [timm] [transformers] [-k PART,PART]

Each traced model is compared with eager on inputs other than its sample. A model that eager
itself cannot build or run from a small default configuration is skipped. A detector, whose Python
code branches on how many boxes survive, may answer other inputs with a guard error; it is then
compared on its sample, and counted apart.
"""

import argparse
import copy
import inspect
import math
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from acc import acc_tracer
from acc.errors import GuardError
from acc.ir import structure

Call = tuple[tuple[Any, ...], dict[str, Any]]
Built = tuple[nn.Module, Callable[[], Call]]
Entry = tuple[str, Callable[[], Built]]

TOLERANCE = 1e-3  # of an output's largest value
MAX_PARAMETERS = 40e6  # of a transformers model that was asked to be small


def images(*shape: int, count: int = 1) -> Callable[[], Call]:
    return lambda: (tuple(torch.randn(shape) for _ in range(count)), {})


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
            return builder(**options, **sizes), lambda: (([torch.rand(3, 128, 160)],), {})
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
    import transformers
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
        return model, lambda: ((), transformers_inputs(model))

    for kind in MODEL_MAPPING_NAMES:
        yield kind, lambda kind=kind: build(kind)


def transformers_inputs(model: Any) -> dict[str, Any]:
    accepted = inspect.signature(model.forward).parameters
    if model.main_input_name == "pixel_values":
        side = getattr(model.config, "image_size", 64)
        return {"pixel_values": torch.randn(1, 3, *([side] * 2 if isinstance(side, int) else side))}
    if model.main_input_name == "input_values":
        return {"input_values": torch.randn(2, 2000)}
    mask = torch.arange(16) < torch.tensor([[16], [int(torch.randint(8, 16, ()))]])
    inputs = {
        "input_ids": torch.randint(3, 30, (2, 16)),
        "attention_mask": mask.long(),
        "decoder_input_ids": torch.randint(3, 30, (2, 7)),
    }
    return {name: value for name, value in inputs.items() if name in accepted}


def error(expected: Any, actual: Any) -> float:
    want, got = structure.tensors_in(expected), structure.tensors_in(actual)
    if [(t.shape, t.dtype) for t in want] != [(t.shape, t.dtype) for t in got]:
        return math.inf
    return max((gap(a, b) for a, b in zip(want, got, strict=True) if a.numel()), default=0.0)


def gap(a: Tensor, b: Tensor) -> float:
    if not torch.equal(a.isfinite(), b.isfinite()):
        return math.inf
    a, b = (t.double().nan_to_num(0, 0, 0) for t in (a, b))
    return float((a - b).abs().max() / (a.abs().max() + 1e-30))


def calibrate(model: nn.Module, call: Call) -> None:
    """Scale each batch norm to its input. With fresh statistics activations vanish, any output is
    close to any other, and a detector's scores all tie."""

    def fit(norm: Any, args: tuple[Tensor, ...]) -> None:
        norm.running_var.fill_(args[0].square().mean().clamp(min=1e-6))

    twin = copy.deepcopy(model)  # so that the model's lazy caches stay empty
    norms = [m for m in twin.modules() if getattr(m, "running_var", None) is not None]
    for norm in norms:
        norm.register_forward_pre_hook(fit)
    if norms:
        seeded(twin, call)
        model.load_state_dict(twin.state_dict())


def seeded(function: Callable[..., Any], call: Call) -> Any:
    torch.manual_seed(1)
    args, kwargs = copy.deepcopy(call)
    return function(*args, **kwargs)


@torch.no_grad()
def judge(build: Callable[[], Built]) -> tuple[str, str]:
    torch.manual_seed(0)
    try:
        model, draw = build()
        for parameter in model.eval().parameters():
            if parameter.is_floating_point() and not parameter.any():
                parameter.normal_(0, 0.02)  # a zero scale or head would hide any fault
        sample, other = draw(), draw()
        calibrate(model, draw())
        twin = copy.deepcopy(model)  # so that the model's lazy caches stay empty
        expected = seeded(twin, other)
    except Exception:
        return "skipped", ""
    verdict = "ok"
    try:
        traced = acc_tracer.trace(model, list(sample[0]), sample_kwargs=sample[1])
        try:
            actual, detail = seeded(traced, other), ""
        except GuardError as failure:
            verdict, detail = "guarded", str(failure.at)
            expected, actual = seeded(twin, sample), seeded(traced, sample)
    except Exception as failure:
        return "refused", f"{type(failure).__name__}: {' '.join(str(failure).split())[:400]}"
    worst = error(expected, actual)
    return (verdict, detail) if worst <= TOLERANCE else ("WRONG", f"error {worst:.1e}")


LIBRARIES = {
    "torchvision": torchvision_models,
    "timm": timm_models,
    "transformers": transformers_models,
}


def main() -> int:
    parser = argparse.ArgumentParser(description="Compare traced models with eager.")
    parser.add_argument("libraries", nargs="*", default=list(LIBRARIES), metavar="LIBRARY")
    parser.add_argument("-k", default="", metavar="A,B", help="parts of model names")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    wrong = 0
    for library in options.libraries:
        count: Counter[str] = Counter()
        for name, build in LIBRARIES[library]():
            if any(part in name for part in options.k.split(",")):
                verdict, detail = judge(build)
                count[verdict] += 1
                if verdict not in ("ok", "skipped"):
                    print(f"{verdict:7} {library}/{name}: {detail}", flush=True)
        verdicts = ("ok", "guarded", "refused", "WRONG", "skipped")
        print(f"{library}: {', '.join(f'{count[v]} {v.lower()}' for v in verdicts)}", flush=True)
        wrong += count["WRONG"]
    return int(wrong > 0)


if __name__ == "__main__":
    sys.exit(main())
