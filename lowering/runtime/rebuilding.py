"""From a recipe, as a file or a pickle holds it, to a variant."""

from __future__ import annotations

from lowering.artifact.recipe import Recipe
from lowering.build.pipeline import build, choose_backend, progress
from lowering.runtime.store import WeightStore
from lowering.runtime.variant import Code, Variant


def rebuilt(recipe: Recipe) -> Variant:
    patterns = recipe.convention.tensor_patterns()
    devices = {pattern.device.type for pattern in patterns if pattern.device}
    backend = choose_backend(recipe.settings, devices)
    built = build(recipe.captured(), backend, recipe.settings, recipe.dynamic or None)
    return loaded(Variant(recipe, Code(built, recipe.objects), WeightStore()))


def loaded(variant: Variant) -> Variant:
    progress.info("packing weights")
    variant.program()
    return variant
