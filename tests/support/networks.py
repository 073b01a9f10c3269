"""Random networks of layers, views and concatenations, to shake out fusion, layout and reuse.

python -m tests.support.networks COUNT [BACKEND]
"""

import random
import sys
import warnings

import torch
import torch.nn.functional as F

from acc.errors import GuardError
from lowering import assert_agrees, lower

CHANNELS = (1, 3, 4, 8, 16, 20, 32, 48, 80)
STEPS = """\
F.conv2d({a}, w({n}, {c}, 1, 1), w({n}))
F.conv2d({a}, w({n}, {c}, 3, 3), w({n}), padding=1)
F.conv2d({a}, w({c}, {c}, 3, 3), padding=1) + {a}
F.conv2d({a}, w({c}, {c}, 1, 1)).add({b}).relu()
F.conv2d({a}, w({n}, {c}, {k}, {j}), stride={s}, padding=({p}, 1), dilation={d})
F.conv2d({a}, w({c}, 1, {k}, {k}), w({c}), stride={s}, padding={k} // 2, groups={c})
F.conv2d({a}, w({c}, {c} // 4, 3, 3), padding=1, groups=4)
F.silu(F.conv2d(F.hardswish(F.conv2d({a}, w({n}, {c}, 1, 1))), w({n}, 1, 3, 3), None,{s},1,1,{n}))
F.conv_transpose2d({a}, w({c}, {n}, {k}, 2), w({n}), stride={s})
F.linear({a}.permute(0, 2, 3, 1), w({n}, {c}), w({n})).permute(0, 3, 1, 2)
F.max_pool2d({a}, 3, {s}, 1)
F.avg_pool2d({a}, 2, ceil_mode=True)
F.interpolate({a}, scale_factor=2.0, mode={mode!r})
F.pad({a}, (1, 0, {p}, 2))
F.group_norm({a}, 4, w({c}))
F.instance_norm({a})
F.layer_norm({a}.permute(0, 2, 3, 1), [{c}], w({c})).permute(0, 3, 1, 2)
F.pixel_shuffle({a}, 2)
F.gelu({a})
F.silu({a})
{a}.relu()
{a}.softmax({dim})
{a}.cumsum({dim}) / 9
{a} + {b}
{a} * {b}.sigmoid()
{a} * w({c}, 1, 1) + w({c}, 1, 1)
{a} * {a}.mean((2, 3), keepdim=True).tanh()
{a} * F.conv2d(F.adaptive_avg_pool2d({a}, 1), w({c}, {c}, 1, 1)).sigmoid()
{a} - {a}.amax({dim}, keepdim=True)
torch.cat([{a}, {b}], 1)
torch.cat([{a}, {b}, {a}.neg()], {dim})
{a}.chunk(2, 1)[{i}]
{a}[:, :, 1:, ::2]
{a}.transpose(2, 3)
{a}.flip({dim})
{a}.roll(1, {dim})
{a}.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)
{a} @ {b}.mT / 9
F.scaled_dot_product_attention({a}, {b}, {b}, is_causal=bool({i}))
""".splitlines()


class Network(torch.nn.Module):
    def __init__(self, source):
        super().__init__()
        self.source, self.weights = source, []
        for line in source.splitlines():
            for text in line.split("w(")[1:]:
                shape = eval(f"[{text.partition(')')[0]}]")
                self.weights.append(torch.randn(shape) / torch.Size(shape[1:]).numel() ** 0.5)
        exec(source, scope := {"torch": torch, "F": F})
        self.run = scope["run"]
        self.eval()

    def forward(self, x):
        weights = (weight for weight in self.weights)
        return self.run(x, lambda *shape: next(weights))


def generate(seed):
    """(a network, two shapes that it takes)."""
    chance = random.Random(seed)
    channels = chance.choice(CHANNELS)
    shapes = [
        (chance.randint(1, 3), channels, chance.randint(5, 20), chance.randint(5, 20))
        for _ in range(2)
    ]
    scopes = [
        {"torch": torch, "F": F, "v0": torch.ones(shape), "w": torch.ones} for shape in shapes
    ]
    names, lines = ["v0"], []
    while len(lines) < 3 + seed % 9:
        a = chance.choice(names[-2:])
        numbers = {
            "n": CHANNELS,
            "k": (1, 2, 3, 5, 7),
            "j": (1, 3),
            "s": (1, 2),
            "d": (1, 2),
            "p": (0, 2),
        }
        numbers |= {"i": (0, 1), "dim": (1, 2, 3), "mode": ("nearest", "bilinear"), "b": names}
        choices = {name: chance.choice(options) for name, options in numbers.items()}
        line = chance.choice(STEPS).format(a=a, c=scopes[0][a].shape[1], **choices)
        try:
            values = [eval(line, scope) for scope in scopes]
        except (RuntimeError, IndexError, ValueError):
            continue
        if values[0].shape[1] == values[1].shape[1] and all(
            min(v.shape[2:]) > 4 and v.numel() < 3e5 for v in values
        ):
            names.append(f"v{len(names)}")
            lines.append(f"    {names[-1]} = {line}\n")
            for scope, value in zip(scopes, values, strict=True):
                scope[names[-1]] = value
    returned = ", ".join([names[-1], chance.choice(names[1:])][: chance.randint(1, 2)])
    return Network(f"def run(v0, w):\n{''.join(lines)}    return {returned}\n"), shapes


@torch.no_grad()
def check(seed, backend="cpu", device="cpu"):
    """Every third network is built for dynamic sizes, and must serve or refuse the other shape."""
    torch.manual_seed(seed)
    network, shapes = generate(seed)
    network.weights = [weight.to(device) for weight in network.weights]
    sample, other = (torch.randn(shape).to(device) for shape in shapes)
    dims = {dim: torch.export.Dim(f"d{dim}", min=1 if dim == 0 else 5, max=99) for dim in (0, 2, 3)}
    try:
        lowered = lower(
            network,
            sample,
            backend=backend,
            dynamic_shapes=[dims] if seed % 3 == 0 else None,
            verify=False,
        )
        assert_agrees(network, lowered, [sample, torch.randn_like(sample)], tolerance=2e-4)
        if seed % 3 == 0 and _takes(lowered, other):
            assert_agrees(network, lowered, [other], tolerance=2e-4)
    except Exception as error:
        raise AssertionError(f"network {seed} on {shapes}: {error}\n{network.source}") from error


def _takes(lowered, image):
    try:
        lowered(image)
    except GuardError:
        return False
    return True


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    failures = 0
    for number in range(int(sys.argv[1])):
        try:
            check(number, *sys.argv[2:])
        except AssertionError as failure:
            failures += 1
            print(failure, flush=True)
    print(f"{int(sys.argv[1]) - failures} agree, {failures} differ")
    sys.exit(int(failures > 0))
