"""From a recipe, as a file or a pickle holds it, to a variant."""

from __future__ import annotations

from dataclasses import replace

from acc.torch_private.on_demand import real
from lowering.artifact import narrow
from lowering.artifact.recipe import Recipe
from lowering.build.partition import Place
from lowering.build.pipeline import Built, build, choose_backend, progress
from lowering.kit.backend import NoCompilerError
from lowering.kit.forking import threads_that_exist
from lowering.runtime.notices import warn
from lowering.runtime.store import WeightStore
from lowering.runtime.variant import Code, Variant


@threads_that_exist()
def rebuilt(recipe: Recipe) -> Variant:
    patterns = recipe.convention.tensor_patterns()
    devices = {pattern.device.type for pattern in patterns if pattern.device}

    def attempt(*, is_cached: bool) -> Built:
        backend = choose_backend(recipe.settings, devices, is_cached=is_cached)
        return build(recipe.captured(), backend, recipe.settings, recipe.dynamic or None)

    try:
        built = attempt(is_cached=True)
    except NoCompilerError:
        built = attempt(is_cached=False)
    if count := narrow.rounded_again(built.optimized):
        warn(
            f"{count} narrow layer(s) are not built as they were saved, so their weights are "
            "rounded twice. Refit the model with its state dict, or save it with full_weights=True"
        )
        recipe = replace(recipe, error=None)
    places = built.stitched.plan.places
    read = {n.target for n in places if n.op == "get_attr" and places[n] is not Place.LOAD}
    objects = {path: real(each) if path in read else each for path, each in recipe.objects.items()}
    recipe = replace(recipe, objects=objects)  # what a call itself reads must be in memory
    return loaded(Variant(recipe, Code(built, recipe.objects), WeightStore()))


def loaded(variant: Variant) -> Variant:
    progress.info("packing weights")
    variant.program()
    return variant
