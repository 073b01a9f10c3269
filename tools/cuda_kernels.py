"""Count a zoo model's kernel launches, and compile its Triton kernels for real GPUs, with no GPU.

    python -m tools.cuda_kernels [--every N] [--jobs N] [MODEL ...]

One process lowers the models in Triton's interpreter. Others, which must not have it, compile.
"""

import argparse
import functools
import inspect
import multiprocessing
import os
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from unittest import mock

MODELS = (
    "torchvision/resnet18 torchvision/mobilenet_v3_small torchvision/vit hf/bert hf/gpt2 hf/llama"
)
PRECISIONS = ("fp32", "fp16", "bf16")
SHARED_BYTES = {80: 163 << 10, 90: 227 << 10}  # that one program may have, by capability


class Kernel(NamedTuple):
    text: str | None  # None for the attention kernel
    unspecialized: tuple[str, ...]
    arguments: tuple[Any, ...]  # a pointer's type, or a number
    warps: int
    stages: int


def eager_ops(model: Any, args: Any, kwargs: Any) -> int:
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode

    class Counter(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            self.count += not (func.is_view or "empty" in func.__name__ or "view" in func.__name__)
            return func(*args, **kwargs or {})

    with torch.no_grad(), Counter() as counter:
        model(*args, **kwargs)
    return counter.count


def launched_by(call: Callable[[], Any]) -> list[Kernel]:
    """Every way that a GPU could choose, in a call that runs no kernel."""
    from triton.runtime.jit import mangle_type

    from lowering.backends.cuda import launch, masked_attention, reporting, tuning

    found = []

    def note(function: Any, _: int, given: Sequence[Any], warps: int = 4, stages: int = 3) -> None:
        text = None if function is masked_attention.kernel else inspect.getsource(function.fn)
        kinds = (x if isinstance(x, int | float) else mangle_type(x) for x in given)
        unspecialized = tuple(function.kwargs.get("do_not_specialize") or ())
        found.append(Kernel(text, unspecialized, tuple(kinds), warps, stages))

    def every_way(choice: Any, memory: Any) -> list[Any]:
        return [kernel for way in choice.ways(memory.size(choice.rows)) for kernel in way]

    with (
        mock.patch.object(launch, "launch", note),
        mock.patch.object(tuning.Choice, "way_for", every_way),
        mock.patch.object(reporting.Reporter, "wait_for", lambda self, _: self.prepare("cpu")),
    ):
        call()
    return found


def unusual_kernels(dtype: Any) -> Callable[[], Any]:
    """A call of those that the zoo lacks: written-out attention, a long sum, rows that are
    written in place after two checks, and a product with many rows."""
    import torch

    from lowering import lower

    layer = torch.nn.Linear(256, 512).to(dtype).eval()

    def model(q: Any, bias: Any, rows: Any, table: Any, at: Any) -> Any:
        scores = q @ q.transpose(2, 3)
        masked = (scores + bias, scores.masked_fill(bias > 0, float("-inf")))
        table.index_copy_(0, at, rows[at])
        return [x.softmax(-1) @ q for x in masked], layer(rows).tanh(), rows.sum()

    shapes = (1, 2, 70, 128), (70, 70), (1024, 256), (9, 256)
    args = [*(torch.zeros(shape, dtype=dtype) for shape in shapes), torch.arange(2)]
    lowered = lower(model, args, backend="cuda", fallback=False, verify=False)
    return lambda: lowered(*args)


def kernels_of(names: list[str]) -> list[Kernel]:
    os.environ["TRITON_INTERPRET"] = "1"
    warnings.simplefilter("ignore")
    import torch

    from lowering.backends.cuda import stages

    with mock.patch.object(stages, "IS_INTERPRETED", False), torch.no_grad():
        dtypes = (torch.float32, torch.float16, torch.bfloat16)
        found = [kernel for dtype in dtypes for kernel in launched_by(unusual_kernels(dtype))]
        return list(dict.fromkeys(found + [kernel for name in names for kernel in _of_model(name)]))


def _of_model(name: str) -> list[Kernel]:
    """In bf16 its batch is dynamic, and is also 1, which Triton compiles in."""
    from lowering import lower
    from lowering.runtime.module import parts_of
    from tests.support import zoo

    (model, args, kwargs), found, counts = zoo.build(name), [], []
    for precision in PRECISIONS:
        dims = zoo.batch_dims(model, args, kwargs) if precision == "bf16" else None
        options: dict[str, Any] = {"precision": precision, "fallback": False, "verify": False}
        lowered = lower(
            model, args, sample_kwargs=kwargs, backend="cuda", dynamic_shapes=dims, **options
        )
        (builder,) = parts_of(lowered)[1].stitched.builders
        counts.append(f"{precision} {len(builder.steps.stages)}")
        for given, named in [(args, kwargs), *([zoo.inputs(name, 1)] if dims else [])]:
            found += launched_by(functools.partial(lowered, *given, **named))
    eager = eager_ops(model, args, kwargs)
    print(f"{name}: eager {eager} ops; launches: {', '.join(counts)}", flush=True)
    return found


def compile_kernel(kernel: Kernel) -> None:
    """With the specializations that a launch on these arguments would get."""
    import triton
    from triton.backends.compiler import GPUTarget

    from lowering.backends.cuda import launch, masked_attention

    text = kernel.text
    function = launch.function_of(text, kernel.unspecialized) if text else masked_attention.kernel
    signature, constants, hints = {}, {}, {}
    for at, (parameter, x) in enumerate(zip(function.params, kernel.arguments, strict=True)):
        is_special = not parameter.do_not_specialize
        if parameter.is_constexpr or (x == 1 and is_special):
            signature[parameter.name], constants[parameter.name] = "constexpr", x
            continue
        signature[parameter.name] = x if isinstance(x, str) else "i32"
        if is_special and (isinstance(x, str) or x % 16 == 0):
            hints[at,] = [["tt.divisibility", 16]]
    source = triton.compiler.ASTSource(function, signature, constants, hints)
    options = launch.OPTIONS | {"num_warps": kernel.warps, "num_stages": kernel.stages}
    for capability, most in SHARED_BYTES.items():
        try:
            built = triton.compile(source, GPUTarget("cuda", capability, 32), options)
        except Exception as error:
            raise RuntimeError(f"{error}\n{text}") from None
        assert built.asm["cubin"] and built.metadata.shared <= most, kernel


def main() -> None:
    parser = argparse.ArgumentParser(description="Count and compile the cuda backend's kernels.")
    parser.add_argument("models", nargs="*", default=MODELS.split(), metavar="MODEL")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="compile every Nth only")
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count() or 1, 8), metavar="N")
    options = parser.parse_args()
    os.environ.pop("TRITON_INTERPRET", None)
    fresh = multiprocessing.get_context("spawn")
    with fresh.Pool(1) as pool:
        found = pool.apply(kernels_of, [options.models])
    kinds = ([k for k in found if (k.text is None) == is_attention] for is_attention in (0, 1))
    chosen = [kernel for kind in kinds for kernel in kind[:: options.every]]
    with fresh.Pool(options.jobs) as pool:
        pool.map(compile_kernel, chosen)
    print(f"{len(chosen)} kernels and block sizes compiled for sm_80 and sm_90")


if __name__ == "__main__":
    main()
