"""Names for the tensors, modules and other objects that a graph refers to."""

from __future__ import annotations

import keyword
import re
from collections.abc import Callable
from typing import Any

from torch import Tensor, fx, nn

from acc.calls.stand_ins import module_behind
from acc.torch_private import own_tensors

_RESERVED = frozenset({*dir(fx.GraphModule), *vars(nn.Module()), "meta", "convention", "run_graph"})
_UNQUOTABLE = re.compile(r'["\\\x00-\x1f\x7f]')  # fx writes names between quotes, unescaped


class Attributes:
    """Objects keep their dotted paths in the model, so that state dicts line up."""

    def __init__(self, model: Callable[..., Any]) -> None:
        self.used: dict[str, Any] = {}
        self._paths: dict[int, tuple[str, Any]] = {}
        self._taken: set[str] = set()
        self._next_suffix: dict[str, int] = {}
        if (module := module_behind(model)) is not None:
            self._name_module(module, "")

    def _name_module(self, module: nn.Module, path: str) -> None:
        self._paths[id(module)] = (path, module)
        for _, name, tensor in own_tensors(module):
            if id(tensor) not in self._paths:
                self.name(tensor, name, under=path)
        for name, child in module.named_children():
            if id(child) not in self._paths:
                self._name_module(child, self._unique(name, path))

    def _unique(self, name: str, under: str) -> str:
        name = _UNQUOTABLE.sub("_", name).replace(".", "_")
        if (name in _RESERVED and not under) or keyword.iskeyword(name):
            name += "_"
        stem = path = f"{under}.{name}" if under else name
        while path in self._taken:
            self._next_suffix[stem] = self._next_suffix.get(stem, 0) + 1
            path = f"{stem}_{self._next_suffix[stem]}"
        self._taken.add(path)
        return path

    def name(self, value: Any, name: str, under: str = "") -> str:
        """Give `value` a path that nothing else has."""
        path = self._unique(name, under)
        self._paths[id(value)] = (path, value)
        return path

    def path_of(self, value: Any) -> str | None:
        return self._paths.get(id(value), (None,))[0]

    def use(self, value: Any) -> str:
        """The path by which the graph will refer to `value`."""
        path = self.path_of(value) or self.name(value, "_constant")
        self.used[path] = value
        return path


def install(root: nn.Module, attributes: dict[str, Any]) -> None:
    """Hang objects on `root` by their paths, without changing any of them."""
    for path in sorted(attributes, key=lambda path: path.count(".")):
        *owners, name = path.split(".")
        if any(".".join(owners[:end]) in attributes for end in range(1, len(owners) + 1)):
            continue  # it is inside a module that is there whole
        owner = root
        for step in owners:
            if not hasattr(owner, step):
                owner.add_module(step, nn.Module().eval())
            owner = getattr(owner, step)
        value = attributes[path]
        if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
            owner.register_buffer(name, value)
        else:
            setattr(owner, name, value)
