"""A recipe as a saved file, and back. docs/deploying.md describes the format."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import asdict, astuple, replace
from typing import Any

import torch
from torch import Tensor, fx

from acc.errors import ArchiveError, BuildError, PassError, UnsupportedOpError, UsageError
from acc.ir import codec
from acc.ir.registry import OPS
from acc.torch_private import storage_of
from lowering.artifact import audit, calls, container, narrow, nodes, tunings, weights
from lowering.artifact.container import cannot_load
from lowering.artifact.files import StrPath
from lowering.artifact.recipe import MeasuredError, Recipe, Settings, StateKeys
from lowering.artifact.values import MissingClassError, Reader, Writer, cannot_save, typed
from lowering.kit.backend import Backend
from passes import PassManager
from passes.shapes.dynamic import DynamicSize

_SAFE_BACKENDS = ("auto", "reference", "cpu", "cuda", "onnx")  # any other name would be imported


def write(
    path: StrPath, recipe: Recipe, changing: Collection[str], optimized: fx.GraphModule | None
) -> None:
    """`changing` are the paths of the weights whose memory a call writes or looks at. If the
    graph is given as it was `optimized`, its narrow layers' weights are saved narrow."""
    objects, settings = recipe.objects, recipe.settings
    writer = Writer({id(objects[at]): keys[0] for at, keys in recipe.keys.of_path.items()})
    captured = codec.decode(recipe.nodes)
    graph: dict[str, Any] = {
        "settings": {
            "backend": getattr(settings.backend, "name", settings.backend),
            "precision": settings.precision,
            "fallback": settings.fallback,
            "keep_checks": settings.keep_checks,
            "min_partition_size": settings.min_partition_size,
            "leave_to_pytorch": [nodes.op_name(OPS[op]) for op in settings.leave_to_pytorch],
            "edited_passes": settings.edit_passes is not None,
        },
        "nodes": nodes.write(captured, objects, writer),
        "call": calls.write(recipe.convention, writer),
        "dynamic": [asdict(size) for size in recipe.dynamic],
        "neutral_keywords": [
            [name, writer.plain(value)] for name, value in recipe.neutral_keywords
        ],
        "removed_checks": [writer.source(at) for at in recipe.removed_checks],
        "state_dict": {
            "used": list(dict.fromkeys(recipe.keys.of_path.values())),
            "unused": recipe.keys.unused,
            "obstacle": recipe.keys.obstacle,
        },
    }
    if settings.tunings:
        graph["tunings"] = tunings.write(settings.tunings, captured, writer)
    if recipe.error:
        graph["error"] = writer.plain(astuple(recipe.error))
    _refuse_shared_memory({at: objects[at] for at in changing}, writer.tensors.values())
    if optimized is not None:
        calls.write(recipe.convention, of_calls := Writer({}))
        if encoded := narrow.write(optimized, objects, of_calls.tensors.values(), writer):
            graph["narrow"] = encoded
    parts = {key: weights.split(tensor) for key, tensor in writer.tensors.items()}
    graph["tensors"] = {key: notes for key, (_, notes) in parts.items() if notes}
    elements = {key: tensor for key, (tensor, _) in parts.items()}
    is_plain = "narrow" not in graph and all(node["kind"] != "function" for node in graph["nodes"])
    container.write(path, 1 if is_plain else 2, graph | writer.tables(), elements)


def _refuse_shared_memory(changing: Mapping[str, Tensor], saved: Collection[Tensor]) -> None:
    """Each tensor is saved by itself, so a write to one would no longer show in another."""
    users = Counter(id(storage) for storage in list(map(storage_of, saved)))
    for path, tensor in changing.items():
        storage = tensor.untyped_storage()
        if users[id(storage)] > 1 or storage.nbytes() != tensor.nbytes:
            raise cannot_save(
                f"it changes {path} in place or reads its strides, and {path} shares its memory",
                None,
                "make it a tensor of its own, or pickle the lowered module instead",
            )


def read(
    path: StrPath,
    classes: Collection[type],
    backend: str | Backend | None,
    edit_passes: Callable[[PassManager], object] | None,
) -> Recipe:
    with torch.inference_mode(False):
        contents = container.read(path)
        with blamed(path):
            settings = _settings(path, contents.graph["settings"], backend, edit_passes)
            return _recipe(path, contents, classes, settings)


def _settings(
    path: StrPath,
    saved: Any,
    backend: str | Backend | None,
    edit_passes: Callable[[PassManager], object] | None,
) -> Settings:
    name, ops = typed(saved["backend"], str), nodes.ops_by_name()
    if backend is None and name not in _SAFE_BACKENDS:
        why = f"it was lowered for the plug-in backend {name!r}, and a file may not choose code"
        raise cannot_load(path, why, f"pass backend={name!r}, or another backend")
    if saved["edited_passes"] and edit_passes is None:
        why = "it was lowered with edit_passes, which a file cannot hold"
        raise cannot_load(path, why, "pass the same function to load, as edit_passes")
    return Settings(
        name if backend is None else backend,
        typed(saved["precision"], str, type(None)),
        typed(saved["fallback"], bool),
        typed(saved["keep_checks"], bool),
        typed(saved["min_partition_size"], int),
        tuple(ops[op] for op in saved["leave_to_pytorch"] if op in ops),
        edit_passes,
    )


def _recipe(
    path: StrPath, contents: container.Contents, classes: Collection[type], settings: Settings
) -> Recipe:
    saved, tensors = contents.graph, contents.weights
    for key, notes in saved["tensors"].items():
        _require_device(path, torch.device(notes.get("device", "cpu")))
        tensors[key] = weights.join(tensors[key], notes)
    reader = Reader(saved, tensors, classes)
    if "narrow" in saved:
        narrow.read(saved["narrow"], reader)
    convention = calls.read(saved["call"], reader)
    graph, objects = nodes.read(saved["nodes"], reader)
    for pattern in convention.tensor_patterns():
        _require_device(path, pattern.device)
    audit.check_inputs(graph, convention)
    audit.check_calls(codec.decode(codec.encode(graph)))

    keys = saved["state_dict"]
    tied = {id(tensors[names[0]]): tuple(typed(n, str) for n in names) for names in keys["used"]}
    of_path = {at: tied[id(value)] for at, value in objects.items() if id(value) in tied}
    unused = tuple(typed(key, str) for key in keys["unused"])
    return Recipe(
        codec.encode(graph),
        objects,
        convention,
        tuple(map(reader.source, saved["removed_checks"])),
        StateKeys(of_path, unused, typed(keys["obstacle"], str, type(None))),
        replace(settings, tunings=tunings.read(saved.get("tunings", []), reader)),
        tuple(DynamicSize(**size) for size in saved["dynamic"]),
        tuple(
            (typed(name, str), typed(reader.plain(value), type(None), bool, int, float, str))
            for name, value in saved.get("neutral_keywords", ())
        ),
        _error(*reader.plain(saved["error"])) if "error" in saved else None,
    )


def _error(mean: Any, worst: Any, count: Any) -> MeasuredError:
    return MeasuredError(typed(mean, float), typed(worst, float), typed(count, int))


def _require_device(path: StrPath, device: torch.device | None) -> None:
    if device is None or device.type == "cpu":
        return
    here = torch.accelerator.current_accelerator()
    count = torch.accelerator.device_count() if here and here.type == device.type else 0
    if (device.index or 0) >= count:
        why = f"it was lowered on {device}, which this machine lacks"
        raise cannot_load(path, why, "lower the model on the kind of device that will run it")


@contextlib.contextmanager
def blamed(path: StrPath, *, has_edited_passes: bool = False) -> Iterator[None]:
    """A checksum does not make a file right: whatever its contents break is the file's fault."""
    of_the_callers_code = (PassError,) if has_edited_passes else ()
    excused = ArchiveError, BuildError, UnsupportedOpError, UsageError, *of_the_callers_code
    try:
        yield
    except excused:
        raise
    except MissingClassError as missing:
        (name,) = missing.args
        hint = f"pass types=[{name.name.rpartition('.')[2]}]"
        raise cannot_load(path, f"the model needs the class {name}", hint) from None
    except nodes.UnknownOpError as unknown:
        kind, _, name = str(unknown).rpartition(":")
        hint = "first import the module that registers it" if kind else "upgrade acc-compiler"
        raise cannot_load(path, f"it uses the op {name!r:.80}, which is unknown", hint) from None
    except ImportError as error:
        raise cannot_load(path, f"it needs {error.name}", f"pip install {error.name}") from error
    except MemoryError as error:
        why = f"it needs more memory than this machine has ({error})"
        raise cannot_load(path, why, "lower the model with a smaller sample") from error
    except Exception as error:
        raise cannot_load(path, f"its graph is malformed ({error!r:.200})") from error
