"""Count a zoo model's kernel launches, and compile its Triton kernels for real GPUs, with no GPU.

    python -m tools.cuda_kernels [--every N] [MODEL ...]

One process lowers the models in Triton's interpreter. Others, which must not have it, compile.
"""

import argparse
import multiprocessing
import os
import warnings
from typing import Any

MODELS = (
    "torchvision/resnet18 torchvision/mobilenet_v3_small torchvision/vit hf/bert hf/gpt2 hf/llama"
)
PRECISIONS, CAPABILITIES = ("fp32", "fp16", "bf16"), (80, 90)
Kernel = tuple[str, tuple[str, ...], Any]  # its text, its parameters' types and its blocks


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


def kernels_of(names: list[str]) -> list[Kernel]:
    os.environ["TRITON_INTERPRET"] = "1"
    warnings.simplefilter("ignore")
    from lowering import lower
    from lowering.backends.cuda import kernels, launch
    from lowering.backends.cuda.program import Generated
    from lowering.runtime.module import parts_of
    from tests.support import zoo

    short = {
        "float32": "fp32",
        "float16": "fp16",
        "bfloat16": "bf16",
        "int64": "i64",
        "int32": "i32",
        "int1": "i1",
    }
    found: dict[Kernel, None] = {}
    for name in names:
        model, args, kwargs = zoo.build(name)
        counts = []
        for precision in PRECISIONS:
            dims = zoo.batch_dims(model, args, kwargs) if precision == "bf16" else None
            options = {
                "precision": precision,
                "dynamic_shapes": dims,
                "fallback": False,
                "verify": False,
            }
            lowered = lower(model, args, sample_kwargs=kwargs, backend="cuda", **options)
            (builder,) = parts_of(lowered)[1].stitched.builders
            sources = [step.source for step in builder.steps if isinstance(step, Generated)]
            counts.append(f"{precision} {len(builder.steps)} ({len(sources)} generated)")
            for source in sources:
                types = [f"*{short[kernels.TYPES[buffer.dtype]]}" for buffer in source.buffers]
                types += ["i32"] * (len(source.sizes) + 1) + ["constexpr"] * 2
                columns = source.columns and builder.typical(source.columns)
                for blocks in launch.candidates(builder.typical(source.rows), columns):
                    found[source.text, tuple(types), tuple(blocks)] = None
        print(
            f"{name}: eager {eager_ops(model, args, kwargs)} ops; launches: {', '.join(counts)}",
            flush=True,
        )
    return list(found)


def compile_kernel(kernel: Kernel) -> None:
    import triton
    from triton.backends.compiler import GPUTarget

    from lowering.backends.cuda import launch

    text, types, (rows, columns, warps) = kernel
    function = launch.function_of(text)
    signature = dict(zip(function.arg_names, types, strict=True))
    source = triton.compiler.ASTSource(function, signature, {"XBLOCK": rows, "RBLOCK": columns})
    for capability in CAPABILITIES:
        try:
            built = triton.compile(
                source, GPUTarget("cuda", capability, 32), launch.OPTIONS | {"num_warps": warps}
            )
        except Exception as error:
            raise RuntimeError(f"{error}\n{text}") from None
        assert built.asm["cubin"]


def main() -> None:
    parser = argparse.ArgumentParser(description="Count and compile the cuda backend's kernels.")
    parser.add_argument("models", nargs="*", default=MODELS.split(), metavar="MODEL")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="compile every Nth only")
    options = parser.parse_args()
    os.environ.pop("TRITON_INTERPRET", None)
    fresh = multiprocessing.get_context("spawn")
    with fresh.Pool(1) as pool:
        chosen = pool.apply(kernels_of, [options.models])[:: options.every]
    with fresh.Pool(min(os.cpu_count() or 1, 8)) as pool:
        pool.map(compile_kernel, chosen)
    print(f"{len(chosen)} kernels and block sizes compiled for sm_80 and sm_90")


if __name__ == "__main__":
    main()
