"""Gathering the statistics of each narrow layer's input, and keeping those that help."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx

from acc.arguments import usage_error
from acc.ir import facts
from lowering.artifact.recipe import ByWeight
from lowering.build.pipeline import progress
from lowering.tuning.simulation import Simulation
from lowering.tuning.trials import Trial, Trials
from passes.core.analysis import argument
from passes.optimize.calibration import Tuning, channel_dim, matrices_of, narrow_products

_LEAST_PEAK = 0.05  # of the channels' mean peak. One that was quiet so far may not always be
_WORTHWHILE = 0.98  # of the error without it, at most. Less of a gain may be chance


@dataclass
class _Channels:
    """Vectors over a layer's input channels."""

    total: Tensor
    peak: Tensor
    weight_peak: Tensor
    rows: int = 0

    def add(self, rows: Tensor) -> None:
        self.total += rows.sum(0)
        self.peak = self.peak.maximum(rows.abs().amax(0))
        self.rows += len(rows)

    def tuning(self) -> Tuning:
        """The factor leaves the input and the weights with the same peak in each channel."""
        peaks = (x.clamp_min(x.mean() * _LEAST_PEAK) for x in (self.peak, self.weight_peak))
        factor = torch.div(*peaks).sqrt()
        factor = factor / factor.median()
        mean = (self.total / self.rows).float()
        return Tuning(mean.cpu(), factor.cpu() if factor.log().isfinite().all() else None)


def calibrated(trials: Trials) -> Trial:
    """The most that lowers the error on the calls, which may be nothing."""
    progress.info("calibrating")
    full = _observed(trials)
    means = ByWeight({weight: replace(tuning, factor=None) for weight, tuning in full.items()})
    for tunings in (full, means) if full else ():
        trial = trials.measure(tunings)
        if trial.error.mean < _WORTHWHILE * trials.first.error.mean:
            return trial
    return trials.first


def _observed(trials: Trials) -> ByWeight:
    found = ByWeight()  # as yet of `_Channels`
    for variant, indices in trials.served(trials.first):
        if not (layers := narrow_products(variant.code.built.optimized.graph)):
            continue
        simulation, objects = Simulation(trials.model, variant), variant.recipe.objects
        watched: dict[fx.Node, _Channels] = {}
        for layer in layers:
            peak = _weight_peak(layer, layers, simulation)
            new = _Channels(torch.zeros_like(peak).double(), torch.zeros_like(peak), peak)
            known = [found.setdefault(objects[path], new) for path in matrices_of(layer)]
            if known and known[0].peak.shape == peak.shape:
                watched[layer] = known[0]
        for index in indices:
            simulation.outputs(trials.calls[index], functools.partial(_note, watched, index))
    return ByWeight({weight: each.tuning() for weight, each in found.items() if each.rows})


def _weight_peak(layer: fx.Node, layers: list[fx.Node], simulation: Simulation) -> Tensor:
    """Over all the layers that take the same input, since they must share its factor."""
    value = argument(layer, "input")
    peaks = []
    for each in value.users:
        if each in layers and argument(each, "input") is value:
            if channel_dim(each) == channel_dim(layer):
                weight = simulation.constants[argument(each, "weight")]
                grouped = weight.unflatten(0, (argument(each, "groups") or 1, -1))
                peaks.append(grouped.abs().amax((1, *range(3, grouped.dim()))).flatten())
    return torch.stack(peaks).amax(0)


def _note(
    watched: dict[fx.Node, _Channels], index: int, layer: fx.Node, given: dict[str, Any], _: Tensor
) -> None:
    if layer not in watched or not given["input"].numel():
        return
    channels, values = watched[layer], given["input"].movedim(channel_dim(layer), -1)
    channels.add(values.reshape(-1, values.shape[-1]))
    if not channels.peak.isfinite().all():
        name = facts.source[layer].module or layer.name
        raise usage_error(
            f"on calibration call {index}, the layer {name} is given a NaN or an infinity",
            "leave that call out",
        )
