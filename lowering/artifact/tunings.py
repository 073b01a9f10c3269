"""What calibration found, as JSON. A weight goes by its node's name, since paths are not saved."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, fx

from lowering.artifact.values import Reader, Writer, typed
from passes.optimize.calibration import Tuning, Tunings


def write(tunings: Tunings, graph: fx.Graph, writer: Writer) -> list[dict[str, Any]]:
    names = {node.target: node.name for node in graph.find_nodes(op="get_attr")}
    return [
        {"weight": names[path]} | {key: writer.value(value) for key, value in vars(tuning).items()}
        for path, tuning in tunings.items()
    ]


def read(entries: Any, reader: Reader) -> Tunings:
    found = {}
    for entry in typed(entries, list):
        mean, factor = (_vector(reader.value(entry[key])) for key in ("mean", "factor"))
        if factor is not None and not (factor > 0).all():
            raise ValueError("a calibrated factor is not positive")
        tuning = Tuning(mean, factor, typed(entry["precision"], str, type(None)))
        found[str(reader.nodes[entry["weight"]].target)] = tuning
    return found


def _vector(value: Tensor | None) -> Tensor | None:
    if value is not None and not (value.dtype == torch.float32 and value.isfinite().all()):
        raise ValueError("a calibrated vector is not finite float32")
    return value
