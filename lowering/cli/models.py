"""The model that a command line or a suite names, and lowering it."""

from __future__ import annotations

import functools
import importlib.util
import linecache
import random
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from acc import acc_tracer
from acc.errors import AccError, UsageError
from acc.ir import structure
from acc.ir.source import Source
from lowering import Backend, LoweredModule, lower, restore
from lowering.build.pipeline import progress
from lowering.cli import blame, dynamic, inputs, libraries, media
from lowering.cli.libraries import Loaded, nearest
from lowering.runtime.verify import Call

_FORMS = "write file.py:factory, torchvision:NAME, timm:NAME or hf:NAME"


@dataclass(frozen=True)
class Job:
    """A model, and how to lower it, as the user wrote them."""

    model: str
    inputs: Sequence[str] = ()
    pretrained: bool | None = None
    processor: str | None = None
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
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(0)  # random weights are the same on every run
        self._loaded, self._line = _load(job, self._folder)
        if job.processor:
            name = _in_folder(job.processor.removeprefix("hf:"), self._folder)
            self._loaded = libraries.with_processor(self._loaded, name)
        self.model = self._loaded.model
        if isinstance(self.model, nn.Module):
            restore(self.model).eval()  # it is the reference, even if its factory optimizes it
            if self._is_on_gpu():
                self.model.cuda()
        if not (specs := job.inputs or self._loaded.specs) and self._loaded.call is None:
            raise UsageError(
                f"{job.model} comes with no inputs",
                hint="give their shapes, such as 1x3x224x224, or return (model, inputs)",
            )
        self.inputs = self.expanded(specs)  # of each call; none for the one that it came with
        self.sample = self.call(self.inputs[0])

    def _is_on_gpu(self) -> bool:
        return self.job.backend == "cuda" and torch.cuda.is_available()

    def expanded(self, specs: Sequence[str]) -> list[list[inputs.Input]]:
        return inputs.expanded(specs, self._folder)

    def call(self, given: Sequence[inputs.Input], seed: int = 0) -> Call:
        call: Any = self._loaded.call
        if given:
            call = inputs.call_of(self.model, given, self._loaded.prepare, seed)
        device = "cuda" if self._is_on_gpu() else None
        args, kwargs = structure.map_leaves(
            call, lambda x: x.to(device, copy=True) if isinstance(x, Tensor) else x
        )
        return args, kwargs

    def dynamic_shapes(self) -> dynamic.Dims | None:
        """Unless some are declared, the sizes that differ among the files of a folder."""
        if self.job.dynamic or len(self.inputs) == 1:
            return dynamic.declared(self.model, self.sample, self.job.dynamic) or None
        return dynamic.differing(self.model, list(map(self.call, self.inputs))) or None

    def run(self, function: Callable[..., blame.Value], *args: Any, **kwargs: Any) -> blame.Value:
        """Call what calls the model, so that a failure names the user's line and the inputs."""
        try:
            return blame.on_behalf_of(self._line, functools.partial(function, *args, **kwargs))
        except Exception as error:
            if self.inputs[0] and not isinstance(error, AccError):
                kinds = (f"{x.dtype} {list(x.shape)}" for x in structure.tensors_in(self.sample))
                given = f"{' '.join(map(str, self.inputs[0]))} ({', '.join(kinds)})"
                vars(error)["acc_inputs"] = given
            raise

    def traced(self) -> torch.fx.GraphModule:
        progress.info("tracing")
        return self.run(acc_tracer.trace, self.model, self.sample[0], sample_kwargs=self.sample[1])

    def options(self) -> dict[str, Any]:
        """Those that `lower` and `optimize` share."""
        listed = [given for spec in self.job.calibration for given in self.expanded([spec])]
        for drawn in (each for (each,) in listed if each.is_drawn):
            what = f"{drawn.text!r} is neither a file of tensors nor a folder of real inputs"
            raise UsageError(what, hint="calibrate on data like the model's own")
        return {
            "backend": backend_of(self.job.backend, self._folder),
            "precision": self.job.precision,
            "calibration": list(map(self.call, listed)) or None,
            "max_error": self.job.max_error,
        }

    def lowered(self, *, verify: bool = True) -> LoweredModule:
        return self.run(
            lower,
            self.model,
            self.sample[0],
            sample_kwargs=self.sample[1],
            dynamic_shapes=self.dynamic_shapes(),
            fallback=self.job.fallback,
            verify=verify,
            **self.options(),
        )


def backend_of(spec: str, folder: Path) -> str | Backend:
    file, _, name = spec.rpartition(":")
    found: str | Backend = _defined_in(folder / file, name) if file.endswith(".py") else spec
    return found


def _in_folder(name: str, folder: Path) -> str:
    """A folder of transformers' beside the suite, or else a repository."""
    return str(folder / name) if (folder / name).is_dir() else name


def _load(job: Job, folder: Path) -> tuple[Loaded, Source]:
    """The model, and the line that defines it."""
    library, _, name = job.model.partition(":")
    if library in libraries.LIBRARIES and name:
        is_pretrained = library == "hf" if job.pretrained is None else job.pretrained
        if not is_pretrained:
            progress.info("its weights are random, since pretrained ones were not asked for")
        try:
            name = _in_folder(name, folder) if library == "hf" else name
            loaded = libraries.LIBRARIES[library](name, is_pretrained)
            return loaded, Source(f"<{job.model}>", 1, "forward")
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
    loaded = _from_factory(_defined_in(folder / file, factory), job.model)
    if images := [x.shape for x in structure.tensors_in(loaded.call) if x.dim() == 4]:
        prepare = media.Preprocessing(image=functools.partial(media.pixels, like=images[0]))
        loaded = replace(loaded, prepare=prepare)
    return loaded, _line_of((folder / file).resolve(), factory)


def _line_of(file: Path, name: str) -> Source:
    defines = re.compile(rf"(def +|class +|(from .+ )?import .*)?\b{re.escape(name)}\b")
    lines = enumerate(linecache.getlines(str(file)), 1)
    return Source(str(file), next((n for n, line in lines if defines.match(line)), 1), name)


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


def _from_factory(factory: Any, spec: str) -> Loaded:
    made = factory if isinstance(factory, nn.Module) or not callable(factory) else factory()
    match made:
        case (model, Tensor() as tensor) if callable(model):
            return Loaded(model, call=([tensor], {}))
        case (model, Mapping() as kwargs) if callable(model):
            return Loaded(model, call=([], dict(kwargs)))
        case (model, [*args]) if callable(model):
            return Loaded(model, call=(args, {}))
        case (model, [*args], Mapping() as kwargs) if callable(model):
            return Loaded(model, call=(args, dict(kwargs)))
    if not callable(made):
        raise UsageError(
            f"{spec} gives a {type(made).__name__}", hint="return a module, or (module, inputs)"
        )
    return Loaded(made)
