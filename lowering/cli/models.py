"""The model that a command line or a suite names, and lowering it."""

from __future__ import annotations

import difflib
import importlib
import importlib.util
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from acc.errors import UsageError
from acc.ir import structure
from lowering import Backend, LoweredModule, lower
from lowering.build.pipeline import progress
from lowering.cli import inputs as input_specs
from lowering.runtime.verify import Call

_FORMS = "write file.py:factory, torchvision:NAME, timm:NAME or hf:NAME"


@dataclass(frozen=True)
class Job:
    """A model, and how to lower it, as the user wrote them."""

    model: str
    inputs: Sequence[str] = ()
    pretrained: bool | None = None
    dynamic: Sequence[str] = ()
    backend: str = "auto"
    precision: str | None = None
    calibration: Sequence[str] = ()
    max_error: float | None = None
    fallback: bool = True
    folder: str = "."  # that file names are relative to


class Subject:
    """A job's model, in eval mode, and its calls."""

    def __init__(self, job: Job) -> None:
        self.job, self._folder = job, Path(job.folder)
        progress.info("loading %s", job.model)
        torch.manual_seed(0)  # random weights are the same on every run
        self.model, self._usual = _load(job, self._folder)
        if isinstance(self.model, nn.Module):
            self.model.eval()
            if self._is_on_gpu():
                self.model.cuda()
        self.sample = self.call()

    def _is_on_gpu(self) -> bool:
        return self.job.backend == "cuda" and torch.cuda.is_available()

    def call(self, seed: int = 0, specs: Sequence[str] | None = None) -> Call:
        given = specs or self.job.inputs or self._usual
        if given is None:
            raise UsageError(
                f"{self.job.model} comes with no inputs",
                hint="give their shapes, such as 1x3x224x224, or return (model, inputs)",
            )
        call = (
            given
            if isinstance(given, _Given)
            else input_specs.call_of(self.model, given, self._folder, seed)
        )
        device = "cuda" if self._is_on_gpu() else None
        args, kwargs = structure.map_leaves(
            tuple(call), lambda x: x.to(device, copy=True) if isinstance(x, Tensor) else x
        )
        return args, kwargs

    def dynamic_shapes(self) -> Any:
        return input_specs.dynamic_shapes(self.model, self.sample, self.job.dynamic)

    def lowered(self, *, verify: bool = True) -> LoweredModule:
        job, (args, kwargs) = self.job, self.sample
        files = input_specs.files_in(job.calibration, self._folder)
        return lower(
            self.model,
            args,
            sample_kwargs=kwargs,
            backend=backend_of(job.backend, self._folder),
            dynamic_shapes=self.dynamic_shapes(),
            precision=job.precision,
            calibration=[self.call(specs=[file]) for file in files] if files else None,
            max_error=job.max_error,
            fallback=job.fallback,
            verify=verify,
        )


class _Given(tuple[list[Any], dict[str, Any]]):
    """The call that a factory returned."""


_Loaded = tuple[Any, _Given | Sequence[str] | None]


def backend_of(spec: str, folder: Path) -> str | Backend:
    file, _, name = spec.rpartition(":")
    found: str | Backend = _defined_in(folder / file, name) if file.endswith(".py") else spec
    return found


def _load(job: Job, folder: Path) -> _Loaded:
    library, _, name = job.model.partition(":")
    if library in _LIBRARIES and name:
        is_pretrained = library == "hf" if job.pretrained is None else job.pretrained
        if not is_pretrained:
            progress.info("its weights are random, since pretrained ones were not asked for")
        try:
            return _LIBRARIES[library](name, is_pretrained)
        except ModuleNotFoundError as error:
            raise UsageError(
                f"{job.model} needs {error.name}", hint=f"pip install {error.name}"
            ) from error
        except OSError as error:
            raise UsageError(
                f"cannot load {job.model}: {str(error).splitlines()[0]}",
                hint="check the name and the network, or use random weights",
            ) from error
    file, _, factory = job.model.rpartition(":")
    if not file.endswith(".py"):
        hint = f"name the function: {job.model}:factory" if job.model.endswith(".py") else _FORMS
        raise UsageError(f"{job.model!r} does not name a model", hint=hint)
    return _from_factory(_defined_in(folder / file, factory), job.model)


def _defined_in(file: Path, name: str) -> Any:
    if not file.is_file():
        raise UsageError(f"there is no file {file}", hint="check the path")
    file = file.resolve()
    module = sys.modules.get(file.stem)
    if getattr(module, "__file__", None) != str(file):
        spec: Any = importlib.util.spec_from_file_location(f"{file.stem}{'_' * bool(module)}", file)
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        sys.path.insert(0, str(file.parent))  # as for a script
        spec.loader.exec_module(module)
    if not hasattr(module, name):
        public = [each for each in vars(module) if not each.startswith("_")]
        raise UsageError(f"{file.name} defines no {name!r}", hint=nearest(name, public))
    return getattr(module, name)


def nearest(name: str, known: Sequence[str]) -> str:
    close = difflib.get_close_matches(name.lower(), known, n=1)
    return f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(known[:20])}"


def _from_factory(factory: Any, spec: str) -> _Loaded:
    made = factory if isinstance(factory, nn.Module) or not callable(factory) else factory()
    match made:
        case (model, Tensor() as tensor) if callable(model):
            return model, _Given(([tensor], {}))
        case (model, Mapping() as kwargs) if callable(model):
            return model, _Given(([], dict(kwargs)))
        case (model, [*args]) if callable(model):
            return model, _Given((args, {}))
        case (model, [*args], Mapping() as kwargs) if callable(model):
            return model, _Given((args, dict(kwargs)))
    if not callable(made):
        raise UsageError(
            f"{spec} gives a {type(made).__name__}", hint="return a module, or (module, inputs)"
        )
    return made, None


def _from_torchvision(name: str, is_pretrained: bool) -> _Loaded:
    models = importlib.import_module("torchvision.models")
    if name not in models.list_models():
        raise UsageError(
            f"torchvision has no model {name!r}", hint=nearest(name, models.list_models())
        )
    return models.get_model(name, weights="DEFAULT" if is_pretrained else None), ["1x3x224x224"]


def _from_timm(name: str, is_pretrained: bool) -> _Loaded:
    timm = importlib.import_module("timm")
    if not timm.is_model(name) and ":" not in name:
        raise UsageError(f"timm has no model {name!r}", hint=nearest(name, timm.list_models()))
    model = timm.create_model(name, pretrained=is_pretrained)
    return model, ["x".join(map(str, (1, *model.pretrained_cfg["input_size"])))]


def _from_transformers(name: str, is_pretrained: bool) -> _Loaded:
    transformers = importlib.import_module("transformers")
    if not is_pretrained and name in transformers.CONFIG_MAPPING:
        config = transformers.AutoConfig.for_model(name)
    else:
        config = transformers.AutoConfig.from_pretrained(name)
    config.use_cache = False
    cls = getattr(transformers, (config.architectures or [""])[0], None)
    if is_pretrained:
        model = (cls or transformers.AutoModel).from_pretrained(
            name, config=config, dtype=torch.float32
        )
    else:
        model = cls(config) if cls else transformers.AutoModel.from_config(config)
    if model.main_input_name == "pixel_values":
        side = getattr(config, "image_size", 224)
        return model, [f"pixel_values=1x3x{side}x{side}"]
    if model.main_input_name != "input_ids":
        return model, None
    names = ["input_ids", "decoder_input_ids"][: 1 + config.is_encoder_decoder]
    return model, [f"{each}=1x32:int64:{config.vocab_size}" for each in names]


_LIBRARIES: dict[str, Callable[[str, bool], _Loaded]] = {
    "torchvision": _from_torchvision,
    "timm": _from_timm,
    "hf": _from_transformers,
}
