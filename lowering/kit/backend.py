"""A backend: its converters, and the builder that they work with."""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeVar

import sympy
from torch import Tensor, fx

from acc.errors import BuildError, UsageError
from acc.ir import facts, metadata
from acc.ir.registry import OPS, Function, Trait
from acc.ir.source import Source
from lowering.kit.weights import Weight, Weights
from passes import Pass, rule
from passes.core import analysis, derived
from passes.core.builder import env_of
from passes.core.rewrite import Rule
from passes.shapes import Shaped, sizes
from passes.shapes.env import Condition
from passes.shapes.inference import symbolic
from passes.shapes.sizes import Size

Check = Callable[[fx.Node], str | None]  # the reason for refusing a node, or None
Program = Callable[..., Sequence[Any]]
Value = TypeVar("Value")


class NoCompilerError(BuildError):
    """A backend can build nothing new, though its cache may have what a saved model needs."""


@dataclass(frozen=True)
class KernelTime:
    """A program may have a method `profile(*inputs)`, which lists these in running order."""

    name: str
    nodes: tuple[str, ...]  # the names of the graph nodes that the kernel computes
    seconds: float


@dataclass(frozen=True)
class Binding:
    """A symbol's value on a call is `(inputs[index].shape[dim] - offset) // scale`."""

    index: int
    dim: int
    scale: int = 1
    offset: int = 0

    def read(self, inputs: Sequence[Tensor]) -> int:
        return self.value(inputs[self.index].shape)

    def value(self, shape: Sequence[int]) -> int:
        """The same, from the shape of that input."""
        return (shape[self.dim] - self.offset) // self.scale


@dataclass
class Partition:
    """A run of nodes that one program computes."""

    nodes: list[fx.Node]
    inputs: list[fx.Node]
    outputs: list[fx.Node]
    symbols: dict[sympy.Symbol, Binding]
    precision: str | None = None
    interruption: str | None = None  # why the call is more than this one program, if it is
    # Outputs that the call ends by writing over an input, with nothing between that can fail.
    overwrites: dict[fx.Node, fx.Node] = field(default_factory=dict)

    def translate(
        self,
        size: Size,
        *,
        number: Callable[[int], Value],
        input_size: Callable[[int, int], Value],
        operation: Callable[[str, Value, Value], Value],
    ) -> Value:
        """A size, computed in the backend's own terms from the sizes of the partition's inputs.

        Args:
            number: Gives a constant.
            input_size: Gives `inputs[index].shape[dim]`, from `index` and `dim`.
            operation: Gives "add", "mul", "floordiv", "min" or "max" of two values.
        """

        def leaf(part: Size) -> Value:
            if isinstance(part, int):
                return number(part)
            at = self.symbols[part]
            value = input_size(at.index, at.dim)
            value = operation("add", value, number(-at.offset)) if at.offset else value
            return operation("floordiv", value, number(at.scale)) if at.scale != 1 else value

        translated: Value = sizes.fold(size, leaf, operation)
        return translated


class Builder(abc.ABC):
    """Builds the program for one partition.

    `input` and `constant` say what a converter gets in place of a tensor, and a converter returns
    the same for its result (a tuple of them for an op with several). While a converter runs,
    `node` is the node that it converts.
    """

    node: fx.Node

    def __init__(self, partition: Partition) -> None:
        self.partition = partition
        self.notes: list[str] = []  # for the report

    @property
    def result(self) -> Shaped:
        """The shape and dtype of the node being converted."""
        result: Shaped = symbolic(self.node)
        return result

    def expect(self, op: str, left: Size, right: Size) -> None:
        """Build only for calls where `left op right`. PyTorch runs the partition on the others.

        `op` is eq, ne, lt, le, gt or ge. From here on, `env.decide` knows that it holds.
        """
        env, condition = env_of(self.node.graph.owning_module), Condition(op, left, right)
        if not env.decide(op, left, right):
            if unbound := condition.symbols - self.partition.symbols.keys():
                raise ValueError(f"{condition} cannot be checked: the partition has no {unbound}")
            env.choose(condition)

    def assume(self, op: str, left: Size, right: Size) -> bool:
        """Whether `left op right` on the sample. Other calls are expected to go the same way."""
        condition = Condition(op, left, right)
        outcome = condition.holds(env_of(self.node.graph.owning_module).samples)
        self.expect((condition if outcome else condition.negated()).op, left, right)
        return outcome

    @abc.abstractmethod
    def input(self, node: fx.Node) -> Any:
        """Called for each of the partition's inputs, in order."""

    @abc.abstractmethod
    def constant(self, weight: Weight) -> Any:
        """Called for each tensor that follows from the weights alone. It has no value yet."""

    @abc.abstractmethod
    def finish(self, outputs: list[Any]) -> None:
        """Called once, with the values of the partition's outputs: the time to compile."""

    @abc.abstractmethod
    def load(self, weights: Weights) -> Program:
        """The function from the input tensors to the outputs. Called again if weights change.

        It must leave its inputs alone, and return memory that no later call reuses. If it has a
        method `overwriting`, calls use that instead: it may compute any of `partition.overwrites`
        in the input itself, and must write nothing there if it raises.
        """

    def export(self, path: Path, weights: Weights, inputs: list[str], outputs: list[str]) -> None:
        """Write the program to a file, if the backend has a format. The lists are names to use."""
        raise NotImplementedError


@dataclass(frozen=True)
class Converter:
    convert: Callable[..., Any]
    requires: tuple[Check, ...]
    slower: tuple[Check, ...] = ()


@dataclass(eq=False)
class Backend:
    """A name, a builder, and a converter for each op that it can run.

    Args:
        builder: Makes the `Builder` for a partition.
        devices: The device types of the tensors that it takes; None for any.
        sizes: "static" if every size must be an int; "symbolic" if a size may be a sympy
            expression in the partition's symbols; "any" if numbers may also be inputs, and
            shapes may depend on data.
        requires: Checks that every node must pass.
        precisions: The values of `lower(precision=)` that it offers.
        format_for: Given a linear layer or a convolution and the precision, the format in which
            it becomes a `narrow_` op, or a dict with that op's `format` and `tile`. It may
            decline, with `require`.
        passes: Run after the standard ones.
        check_available: Raises `BuildError` if this machine lacks something that it needs. If
            it returns a string, `acc info` shows that.
        widens_halves: The products of a bfloat16 or float16 model reach it in float32.
    """

    name: str
    builder: Callable[[Partition], Builder]
    devices: Sequence[str] | None = ("cpu",)
    sizes: Literal["static", "symbolic", "any"] = "static"
    requires: Sequence[Check] = ()
    precisions: Sequence[str] = ()
    passes: list[Pass] = field(default_factory=list)
    check_available: Callable[[], object] = lambda: None
    format_for: Callable[[fx.Node, str], str | dict[str, Any]] | None = None
    widens_halves: bool = False
    # Writes a recipe as a library, given a folder, a name and a target. It is the cpu backend's.
    write_library: Callable[..., None] | None = field(default=None, init=False)
    converters: dict[Callable[..., Any], Converter] = field(default_factory=dict, init=False)
    decompositions: dict[Callable[..., Any], Rule] = field(default_factory=dict, init=False)

    def converter(
        self, *ops: Callable[..., Any], requires: Iterable[Check] = (), slower: Iterable[Check] = ()
    ) -> Callable[[Function], Function]:
        """Register `convert(builder, **kwargs)` for calls of `ops` that pass every check.

        A check in `slower` says why PyTorch is the faster on a call, which is then left to it
        unless `fallback=False`.
        """
        _require_ops(ops)

        def register(convert: Function) -> Function:
            self.converters |= dict.fromkeys(
                ops, Converter(convert, tuple(requires), tuple(slower))
            )
            return convert

        return register

    def restrict(
        self, *ops: Callable[..., Any], requires: Iterable[Check] = (), slower: Iterable[Check] = ()
    ) -> None:
        """Add checks to converters that are registered already."""
        for op in ops:
            converter = self.converters[op]
            self.converters[op] = Converter(
                converter.convert, (*converter.requires, *requires), (*converter.slower, *slower)
            )

    def decomposition(self, op: Callable[..., Any]) -> Callable[[Function], Function]:
        """Register `decompose(node, **kwargs)`, which writes `op` in other acc ops.

        It is used for the calls that no converter takes, if all the new ops are taken.
        """
        _require_ops([op])

        def register(decompose: Function) -> Function:
            def unless_converted(root: fx.Node, **kwargs: Any) -> Any:
                wanted = self.refusal(root) is not None and not analysis.is_constant(root)
                return decompose(root, **kwargs) if wanted else None

            self.decompositions[op] = rule(op)(functools.wraps(decompose)(unless_converted))
            return decompose

        return register

    def refusal(self, node: fx.Node) -> str | None:
        """Why this backend cannot run a node, or None if it can."""
        converter = self.converters.get(node.target) if callable(node.target) else None
        if reason := derived.in_place.get(node):
            return f"its tensor is changed in place, and {reason}"
        if converter is None:
            known = callable(node.target) and node.target in OPS
            return "there is no converter for it" if known else "it is not an acc op"
        checks = (self._check_sizes, self._check_devices, *self.requires, *converter.requires)
        return next(filter(None, (check(node) for check in checks)), None)

    def handicap(self, node: fx.Node) -> str | None:
        """Why PyTorch runs a node faster than this backend, which can run it; or None."""
        reasons = (check(node) for check in self.converters[analysis.op_of(node)].slower)
        return next((f"PyTorch is the faster here, since {why}" for why in reasons if why), None)

    def _check_devices(self, node: fx.Node) -> str | None:
        if (allowed := self.devices) is None:
            return None
        tensors = (each for each in (node, *node.all_input_nodes) if each in facts.tensor_meta)
        devices = map(analysis.device_of, tensors)
        return next((f"it has a tensor on {d}" for d in devices if d.type not in allowed), None)

    def _check_sizes(self, node: fx.Node) -> str | None:
        if self.sizes == "any":
            return None
        if node in derived.unruled:
            if metadata.traits(node) & Trait.OPAQUE:
                return "its sizes are unknown, since it is not registered with pure=True"
            if metadata.traits(node) & Trait.FOREIGN:
                return "fake tensors do not give its sizes; register it with a rule as shapes="
            return "a size depends on data"
        found = []
        for each in (node, *node.all_input_nodes):
            if each in facts.tensor_meta:
                found += [size for t in analysis.tensors_of(symbolic(each)) for size in t.shape]
            elif not isinstance(symbolic(each), int | sympy.Expr):
                return f"{each.name} is a Python value that is computed at run time"
            else:
                found.append(symbolic(each))
        return None if self.sizes == "symbolic" or sizes.is_static(*found) else "a size is dynamic"


def _require_ops(ops: Sequence[Any]) -> None:
    for op in ops:
        if op not in OPS:
            raise UsageError(
                f"{getattr(op, '__name__', op)!r} is not an acc op",
                Source.of_caller(),
                "pass one of acc.acc_ops, or a function given to register_acc_op",
            )
