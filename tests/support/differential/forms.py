"""The statements that programs are made of. Changing them changes what each seed draws."""

from tests.support.differential.table import FORMS, ROUNDED, SPECIAL, ZERO, Flaw, forms

__all__ = ["FORMS"]

ANY_RANK, MATRICES = (0, 1, 1, 2, 2, 3, 3, 4), (2, 2, 3, 4)
FLOATS, NUMBERS = "fffffffd", "ffffflli"
SMOOTH = {"kinds": FLOATS, "adds": ROUNDED}
FINITE = {**SMOOTH, "bears": ROUNDED}  # limits.md says how NaN and infinity may spread in these
STEEP = {**SMOOTH, "bears": ZERO}
STEPPED = {"bears": ZERO | SPECIAL}

# Element by element.
unary, binary = "torch.@({x})", "torch.@({x}, {like(x, 'ffl' if x.kind in 'fl' else None)})"
forms(unary, names="abs neg relu clone detach isnan isinf nan_to_num", ranks=ANY_RANK)
forms(unary, names="sign floor ceil round trunc logical_not", **STEPPED)
forms(unary, names="erf atan tanh sigmoid", **SMOOTH)
forms(unary, names="exp expm1 sin cos sinh cosh", **FINITE)
forms(unary, names="sqrt log log2 log10 log1p tan asin acos", **STEEP)
forms(unary, names="reciprocal rsqrt", **STEEP | {"bears": Flaw.NONE})
forms("F.@({x})", names="selu softsign silu mish logsigmoid hardsigmoid hardswish", **FINITE)
forms(
    "F.leaky_relu({x}, {pick(0.1, 0, -2)})",
    "F.elu({x}, {pick(1.0, 0.5)})",
    "F.celu({x}, {pick(1.0, 2.0)})",
    "{x}.lerp({like(x)}, {pick(0.25, 1, like(x))}).hypot({like(x)})",
    "F.gelu({x}, approximate={pick('none', 'tanh')!r})",
    "F.softplus({x}, {pick(1, 2)}, {pick(20, 30)})",
    "F.hardtanh({x}, {pick(-1, 0)}, {pick(0, 6)})",
    "ops.hardswish(input={x}) + ops.log1p(input={x}.abs())",
    "F.glu({x}, {d})",
    "F.prelu({x}, {new('f', pick(1, x[min(1, x.rank - 1)]))})",
    "torch.view_as_real(torch.polar({x}, {like(x)}))",
    **FINITE,
)
forms(binary, names="add sub mul maximum minimum", ranks=ANY_RANK, weight=1)
forms(binary, names="eq ne lt le gt ge logical_and logical_or logical_xor", **STEPPED)
forms(binary, names="div atan2", kinds=NUMBERS, bears=Flaw.NONE, adds=ROUNDED)
forms(binary, names="bitwise_and bitwise_or bitwise_xor", kinds="llib")
forms(
    "torch.@({x}, {like(x) if flag() else size()})",
    names="floor_divide remainder fmod",
    kinds=NUMBERS,
    bears=Flaw.NONE,
)
forms(
    "torch.div({x}, {like(x) if flag() else size()}, rounding_mode='trunc')",
    "{x} ** {pick(0, 1, 2, 3, -1, size())}",
    kinds=NUMBERS,
    bears=Flaw.NONE,
    adds=ROUNDED,
)
forms("{x} ** {pick(0.5, -0.5, 1.5, like(x))}", "{x} / {size()}", **STEEP | {"bears": Flaw.NONE})
forms("~{x}", kinds="lib")
forms("{x} @ {like(x) if flag() else size()}", names="<< >>", kinds="li")
forms(
    "{x} {pick('+', '-', '*')} {size()}",
    "{x}.clamp({pick(None, -1, size())}, {pick(1, 0.5, size())})",
    "{x}.clamp(max={like(x)})",
    "torch.where({like(x, 'b')}, {x}, {like(x) if flag() else size()})",
    "{x}.masked_fill({like(x, 'b')}, {pick(0, '-inf', size())})",
    kinds=NUMBERS,
)
forms("{x}.{pick('float', 'long', 'int', 'bool', 'double')}()", "{x} > {size()}", bears=ZERO)

# Views, and other rearrangements.
forms(
    "{x}.reshape({pick(-1, '-1, 2', '2, -1', f'{size()}, -1', f'-1, {x[d]}', x[d] + ', 1, -1')})",
    "{x}.flatten({pick(0, d)}, {pick(-1, e)})",
    "{x}.unflatten({d}, {pick((-1, 2), (1, -1), f'({size()}, -1)')})",
    "{x}.unsqueeze({d}).squeeze({pick(d, d, e, '')})",
    "{x}.permute({shuffled(x.rank)}){pick('', '.contiguous()')}",
    "{x}.transpose({d}, {e}).reshape({x}.shape)",
    "{x}.unsqueeze(0).expand({size()}, *{x}.shape)",
    "{x}[..., -1:].expand(*{x}.shape[:-1], {size()})",
    "{x}.narrow({d}, {size()}, {size()})",
    "{x}[{size()}:]",
    "{x}[..., {pick('', size())}:{pick('', size())}:{pick('', 2, 3, size())}]",
    "{x}.select({d}, {size()})",
    "{x}.split({pick(1, 2, 4, size())}, {d})[{pick(0, 0, 1, -1)}]",
    "{x}.split([{(first := size())}, {x[d]} - {first}], {d})[{pick(0, 1)}]",
    "{x}.chunk({pick(1, 2, 3)}, {d})[{pick(0, 1, -1)}]",
    "{x}.tensor_split({pick(2, 3)}, {d})[{pick(0, -1)}]",
    "{x}.unfold({d}, {size()}, {pick(1, 2, size())})",
    "torch.cat([{x}, {new(x.kind, *x.shape_with(d, free()))}, {x}][{pick(0, 1)}:], {d})",
    "torch.stack([{x}, {new(x.kind, *x.shape)}], {d})",
    "{x}.repeat({several(x.rank + pick(0, 1), 1, 1, 2, size())})",
    "{x}.repeat_interleave({size()}, {pick(d, d, None)})",
    "{x}.flip({pick([d], [d, e])})",
    "{x}.roll({size()}{pick('', f', {d}', f', {d}')})",
    "F.pad({x}, {sizes(2 * pick(1, 1, 2))}, value={pick(None, 1)})",
    "ops.laid_out(input={x}, order={shuffled(x.rank)})",
    adds=Flaw.NONE,
    weight=2,
)
forms(
    "{x}.diagonal({size()}, {d}, {e})",
    "{x}.tril({size()})",
    "{x}.triu({size()})",
    ranks=MATRICES,
)
EDGES = {"kinds": FLOATS, "ranks": (2, 3, 3, 4)}
forms(
    "F.pad({x}, {several(2 * (x.rank - pick(1, 2, 2)), 0, 1, 2, 3, -1, size())}, '@')",
    names="reflect replicate",
    **EDGES,
)
# Where it both crops and wraps, eager returns memory that it has not written.
forms("F.pad({x}, {several(2 * (x.rank - pick(1, 2, 2)), 0, 1, 2, 3, x[d])}, 'circular')", **EDGES)
forms(
    "{x}.diff({pick(1, 2)}, {d})",
    "{x}.repeat_interleave({index(3, x[d])}, {d})",
    "{x}.contiguous().clone().as_strided(({size()}, 2), (1, {pick(0, 1)}))",
    "torch.view_as_real(torch.view_as_complex(torch.stack([{x}, -{x}], -1)) * 2)",
    kinds="f",
    bears=ROUNDED,
)
forms("F.pixel_shuffle({x}, 2)", ranks=(3, 4), fixed=(-3,))
forms("F.pixel_unshuffle({x}, {pick(1, 2, 2)})", ranks=(3, 4))

# Indexing.
forms(
    "{x}[{index(x[0], *[free()] * pick(0, 1, 1, 2), wraps=True)}]",
    "{x}[..., {index(x[-1], free(), wraps=True)}, None]",
    "{x}.index_select({d}, {index(x[d], free(), kind=pick('l', 'i'))})",
    "{x}.gather({d}, {index(x[d], *x.shape_with(d, free()))})",
    "{x}[{new('b', *x.shape[:pick(1, 2)])}]",
    "{y} = {x}.clone(); {y}[{size()}:{size()}] = {pick(1, size())}",
    "{y} = {x}.clone(); {y}[..., {size()}] = {new(x.kind, *x.shape[:-1])}",
    "{y} = {x}.clone(); {y}[{new('b', x[0])}] = 1",
    "{y} = {x}.clone(); {y}[{(i := index(x[0], free(), wraps=True))}] = "
    "{new(x.kind, pick(1, i[0]), *x.shape[1:])}",
    "{x}.index_copy({d}, {(i := index(x[d], free()))}, {new(x.kind, *x.shape_with(d, i[0]))})",
    "{x}.scatter({d}, {(i := index(x[d], *x.shape_with(d, free())))}, "
    "{new(x.kind, *i.shape) if flag() else 1})",
    "{x}.masked_scatter({like(x, 'b')}, {new(x.kind, *x.shape)})",
    adds=Flaw.NONE,
)
forms(
    "{x}[{(i := index(x[0], free()))}, {pick('', '..., ')}{index(x[-1], pick(1, i[0]))}]",
    "{x}[{size()}, {index(x[1], free())}]",
    ranks=MATRICES,
)
forms(
    "{x}.index_add({d}, {(i := index(x[d], free()))}, {new(x.kind, *x.shape_with(d, i[0]))}, "
    "alpha={pick(1, 1, 2)})",
    "{x}.scatter_reduce({d}, {(i := index(x[d], *x.shape_with(d, free())))}, "
    "{new(x.kind, *i.shape)}, {pick('sum', 'sum', 'amax', 'amin')!r}, "
    "include_self={pick(True, True, False)})",
    "{x}.index_put(({(i := index(x[0], free(), wraps=True))},), "
    "{new(x.kind, pick(1, i[0]), *x.shape[1:])}, accumulate=True)",
    kinds=NUMBERS,
    bears=ROUNDED,
)
forms("{x}.nonzero()", "{x}.nonzero_static(size={size()})", **STEPPED)
forms("{x}.masked_select({like(x, 'b')})", adds=Flaw.NONE)
forms(
    "torch.ops.torchvision.nms({new('f', x[0], 4)}.abs().cumsum(1), {x}, {pick(0.125, 0.5)})",
    kinds="f",
    ranks=(1,),
    bears=ZERO,
)
forms(
    "F.one_hot({index((classes := pick(3, x[0])), free())}, {pick(classes, classes, -1)})",
    "F.embedding({index(x[0], free(), free())}, {x})",
    "F.embedding({index(5, free())}, {w(5, pick(1, 3, 20))})",
    kinds="f",
    ranks=(2,),
)
forms(
    "F.embedding_bag({index(5, free(), free())}, {held(5, 3)}, mode={pick('sum', 'max')!r})",
    "F.embedding_bag({(i := index(5, free()))}, {held(5, 19)}, {offsets(i[0])}, "
    "mode={pick('sum', 'mean', 'max')!r}, padding_idx={pick(None, None, 1)})",
    "F.embedding_bag({(i := index(x[0], free()))}, {x}, {offsets(i[0])}, mode='sum', "
    "per_sample_weights={new('f', i[0])})",
    **FINITE | {"kinds": "f", "ranks": (2,)},
)

# Reductions, scans and orderings.
dims = "{pick(d, d, (d, e), tuple(range(x.rank)))}, keepdim={flag()}"
forms(f"{{x}}.@({dims})", names="sum amax amin", weight=1)
forms(f"{{x}}.@({dims})", "{x}.@()", names="any all", **STEPPED)
forms("{x}.@()", names="sum max min", ranks=ANY_RANK)
forms(f"{{x}}.@({dims})", names="mean logsumexp", **SMOOTH)
forms(f"{{x}}.@({dims}, correction={{pick(0, 1, 2)}})", names="var std", **STEEP)
forms(
    f"torch.linalg.@({{x}}, {{pick(2, 1, 0, 3, 'inf', '-inf')}}, {dims})",
    names="vector_norm norm",
    **STEEP,
)
forms("{x}.clamp(-2, 2).@({d})", names="prod cumprod", kinds=NUMBERS, bears=ZERO, adds=ROUNDED)
forms("{x}.@({d})", names="softmax log_softmax", **SMOOTH, weight=1)
forms("{x}.cumsum({d})")
forms("{x}.@({d}, {flag()})[{pick(0, 1)}]", names="max min", **STEPPED)
forms("{x}.@({pick(d, d, '')})", names="argmax argmin", kinds=NUMBERS, **STEPPED)
forms(
    "{x}.cummax({d})[{pick(0, 1)}]",
    "{x}.topk({size()}, {d}, {flag()})[0]",
    "{x}.sort(dim={d}, descending={flag()}, stable=True)[{pick(0, 1)}]",
    "torch.searchsorted({new(x.kind, free())}.sort()[0], {x}, right={flag()})",
    "{x}.float().histc({pick(1, 4, size())}, -2, 2)",
    kinds=NUMBERS,
    bears=ZERO,
)
forms(
    "torch.view_as_real(torch.fft.fftn({x}, {pick(None, sizes(1))}))",
    "torch.fft.rfft({x}, {pick(None, 6, 9)}, {d}).abs()",
    **FINITE,
)
forms(
    "{x}.stft({pick(2, 4, 5)}, {pick(1, 3)}, center={flag()}, return_complex=True).real",
    **FINITE,
    ranks=(1, 2),
)
forms(
    "torch.cdist({x}, {new(x.kind, free(), x[-1])}, {pick(2, 2, 1, 'inf')})",
    "F.cosine_similarity({x}, {like(x)}, {d})",
    **STEEP | {"bears": Flaw.NONE},
    ranks=MATRICES,
)

# Products and layers.
LAYER = {**FINITE, "kinds": "f"}
forms(
    "{x}.matmul({new(x.kind, *pick([], [], [1], x.shape[-3:-2]), x[-1], free())})",
    "{x}.matmul({new(x.kind, x[-1])})",
    "{x}.transpose(0, -1).matmul({x}.transpose(0, -min({x.rank}, 2)))",
    "torch.einsum('...i,...i->...', {x}, {like(x)})",
    "torch.einsum('i...,ij->j...', {x}, {new(x.kind, x[0], free())})",
    "torch.einsum('...i,j,ij', {x}, {(v := new(x.kind, free()))}, {new(x.kind, x[-1], v[0])})",
    kinds="fffffl",
    bears=ROUNDED,
)
forms(
    "F.linear({x}, {held((out := pick(1, 3, 20, 70)), x[-1])}, {maybe(out)})",
    "(F.linear({x}, {w(3, x[-1])}, {w(3)}) + {new('f', *x.shape[:-1], 3)}).relu()",
    "F.linear({x}, {w(2, x[-1])}).sum(-1) + F.linear({x}, {w(5, x[-1])}).tanh().sum(-1)",
    "{x}.matmul({w(x[-1], pick(1, 5))})",
    **LAYER,
    fixed=(-1,),
    weight=2,
)
for n in (1, 2, 3):
    image = {**LAYER, "ranks": (n + 1, n + 2, n + 2), "weight": 1 / n}
    kernel, channels = f"*[pick(1, 2, 3, 3) for _ in range({n})]", f"x[{-n - 1}]"
    stride, padding = f"{{several({n}, 1, 1, 2, 3)}}", f"{{several({n}, 0, 1, 1, 2)}}"
    dilation, window = f"{{several({n}, 1, 1, 1, 2)}}", f"{{several({n}, 1, 2, 3, 3, 4)}}"
    forms(
        f"F.conv{n}d({{x}}, {{held((out := pick(2, 4, 18)), "
        f"{channels} + ' // ' + str(groups := pick(1, 1, 2)), {kernel})}}, {{maybe(out)}}, "
        f"{stride}, {padding}, {dilation}, {{groups}})",
        f"F.conv{n}d({{x}}, {{w({channels}, 1, {kernel})}}, None, {stride}, {padding}, {dilation}, "
        f"{{{channels}}})",
        f"F.conv_transpose{n}d({{x}}, {{held({channels}, 2, {kernel})}}, "
        f"{{maybe(2 * (groups := pick(1, 1, 2)))}}, {stride}, {padding}, "
        f"{{several({n}, 0, 0, 1)}}, {{groups}}, {dilation})",
        **image,
        fixed=(-n - 1,),
    )
    margin = f"{{several({n}, 0, 1)}}"
    forms(
        f"F.max_pool{n}d({{x}}, {window}, {stride}, {margin}, {dilation}, {{flag()}})",
        f"F.avg_pool{n}d({{x}}, {window}, {stride}, {margin}, {{flag()}}, {{flag()}})",
        f"F.adaptive_avg_pool{n}d({{x}}, {{several({n}, 1, 2, 3, size())}})",
        **image,
    )
    modes = [
        "nearest",
        "nearest-exact",
        "area",
        *[["linear"], ["bilinear", "bicubic"], ["trilinear"]][n - 1] * 2,
    ]
    how = (
        f"mode={{(mode := pick(*{modes}))!r}}, "
        "align_corners={flag() if mode[-3:] in ('ear', 'bic') else None}"
    )
    forms(
        f"F.interpolate({{x}}, {{several({n}, 1, 4, size(), size())}}, {how})",
        f"F.interpolate({{x}}, scale_factor={{several({n}, 0.5, 1, 1.125, 1.25, 1.5, 2, 2.25)}}, "
        f"{how}, recompute_scale_factor={{pick(None, None, True)}})",
        **image | {"ranks": (n + 2,), "weight": 1},
    )
forms(
    "(F.conv2d({x}, {w(x[1], x[1], 3, 3)}, {maybe(x[1])}, padding=1) + {x}).relu()",
    "F.batch_norm(F.conv2d({x}, {w(3, x[1], 2, 3)}, padding='same'), {w(3)}, {w(3, low=1)})",
    **LAYER,
    ranks=(4,),
    fixed=(1,),
)
sliding = "{several(2, 1, 2, 3)}, {several(2, 1, 1, 2)}, {several(2, 0, 1, 2)}, {several(2, 1, 2)}"
forms(
    "F.adaptive_max_pool2d({x}, {several(2, 1, 2, 3, size())})",
    "F.avg_pool2d({x}, {several(2, 1, 2, size())}, divisor_override={pick(None, 3)})",
    f"F.unfold({{x}}, {sliding})",
    f"{{y}} = {sliding}; {{y}} = F.fold(F.unfold({{x}}, *{{y}}), {{x}}.shape[-2:], *{{y}})",
    **LAYER,
    ranks=(3, 4),
)
forms("F.fold({x}, (1, {x[-1]} + {pick(0, 1, size())}), (1, {pick(1, 2)}))", **LAYER, ranks=(2, 3))
forms(
    "F.grid_sample({x}, {new('f', x[0], free(), 2, 2)} / 2, {pick('bilinear', 'bicubic')!r}, "
    "{pick('zeros', 'border', 'reflection')!r}, {flag()})",
    "F.affine_grid({new('f', x[0], 2, 3)}, {x}.shape, False)",
    **LAYER,
    ranks=(4,),
)

# A small variance would magnify rounding errors, so eps is large.
NORM = {**STEEP, "kinds": "f", "ranks": MATRICES}
forms(
    "F.batch_norm({x}, {held(x[1])}, {w(x[1], low=1)}, {maybe(x[1])}, {maybe(x[1])})",
    "F.batch_norm({x}, None, None, {maybe(x[1])}, None, True, eps=0.1)",
    "F.instance_norm({x}, weight={maybe(x[1])}, bias={maybe(x[1])}, eps=0.1)",
    "F.group_norm({x}, {pick(1, 2, 3)}, {maybe(x[1])}, {maybe(x[1])}, 0.1)",
    **NORM,
    fixed=(1,),
)
forms(
    "F.group_norm({x}, {pick(1, 2)}, eps=0.1)",
    "F.layer_norm({x}, {x}.shape[-{(last := pick(1, 2))}:], {new('f', *x.shape[-last:])}, eps=0.1)",
    "F.rms_norm({x}, {x}.shape[-1:], {new('f', x[-1]) if flag() else None}, {pick(None, 0.1)})",
    "F.normalize({x}, dim={d})",
    **NORM,
)
forms(
    "F.scaled_dot_product_attention({x}, {(k := new('f', *x.shape_with(-2, free())))}, "
    "{new('f', *k.shape_with(-1, free()))}, "
    "{new(pick('b', 'f'), pick(1, x[-2]), k[-2]) if (masked := flag()) else None}, "
    "is_causal={not masked and flag()}, scale={pick(None, 0.25)})",
    "({x}.matmul({(k := new('f', *x.shape_with(-2, free())))}.mT) / 4).softmax(-1).matmul({k})",
    **NORM,
)
forms(
    "F.scaled_dot_product_attention({x}, {(k := new('f', x[0], pick(1, 2), free(), x[3]))}, {k}, "
    "enable_gqa=True)",
    **NORM | {"ranks": (4,)},
)
for name, gates, state in (
    ("lstm", 12, "[{y}, {y}]"),
    ("gru", 9, "{y}"),
    ("rnn_tanh", 3, "{y}"),
    ("rnn_relu", 3, "{y}"),
):
    forms(  # torch crashes if the state does not fit the batch
        "{y} = {new('f', (ways := pick(1, 2)), 1, 3)}.repeat(1, {x[1 - (first := flag())]}, 1); "
        f"{{y}} = torch.{name}({{x}} / 4, {state}, "
        f"[{{w({gates}, x[2])}}, {{w({gates}, 3)}} / 8, *[{{w({gates})}}] * 2] * {{ways}}, "
        "True, 1, 0.0, False, {ways == 2}, {first})[{pick(0, 1)}]",
        **LAYER,
        ranks=(3,),
        fixed=(2,),
    )

# Tensors from numbers, and numbers from tensors.
forms(
    "torch.full({sizes(pick(1, 2))}, {pick(1.5, True, size())})",
    "torch.full_like({x}, {size()})",
    "torch.tensor([[{size()}, 1], [{pick(2, 0.5)}, {size()}]])",
    "torch.arange({size()}, {size()}, {pick(1, 1, 2, -1, 0.5, size())})",
    "torch.arange({x[d]}){pick('', '.float()')}",
    "torch.eye({size()}, {size()})",
    "torch.tril_indices({size()}, {size()}, {size()})",
    "{new(x.kind, *x.shape, is_boxed=True)} * {x}",
    "{new(x.kind, *x.shape)}.mul_({x})",
    "{new(x.kind, *x.shape)}[{size()}:].fill_(1)",
    "{x} * {new('l', 1)}.item()",
    "{x}[: {index(x[0])}.item()]",
    "{new('l', free())}.tolist()",
    "{x} if {new('f', 2)}.sum() < 99 else -{x}",
    "{x} if {x[d]} < 99 else -{x}",
    "{(given := new('f', 2, free()))}.stride(-1), {given}.is_contiguous()",
)
forms("torch.equal({x}, {like(x)}), torch.allclose({x}, {x} * 1)", bears=ZERO)
forms("torch.linspace({size()}, {pick(2.5, size())}, {size()})", adds=ROUNDED)
forms(
    "torch.rand({sizes(1)}) + torch.randn(1)",
    "torch.rand_like({(given := new('f', free()))}) + torch.randn_like({given})",
    "F.dropout({new('f', free())}, 0.5)",
    adds=ROUNDED,
)

# Arithmetic on sizes, writes through views, and ops that acc does not know.
forms(
    "{x}[: math.ceil({size()} / 2)]",
    "{x}[min({size()}, 2) : max({size()}, 1)]",
    "{x} + {size()} // {size()}",
    "{x} * ({size()} % {size()})",
    "{x}.{pick('sum', 'flip', 'unsqueeze', 'cumsum')}({size()})",
    "{y} = {x}.clone(); {y}.narrow({d}, {size()}, 1).mul_(2)",
    "{y} = {x}.clone(); {y}[1:] = {x}[:-1]; {y}.transpose({d}, {e})[::2] += 1",
    "{y} = {x}.new_zeros({x[0]} + {size()}, *{x}.shape[1:]); {y}[: {x[0]}] = {x}",
    "{y} = {x}.clone(); {y}[{(m := new('b', x[0]))}] = {x}[{m}] * 2",
    "{x}.contiguous().kron({new(x.kind, free())})",  # torch fails on some other layouts
    kinds=NUMBERS,
)
forms(
    "{x}.cummin({d})[0]",
    "{x}.median({d})[0]",
    "{x}.unique()",
    "{x}[{x} > 0]",
    "torch.tensordot({x}, {x}, ([{d}], [{d}]))",
    kinds=NUMBERS,
    bears=ZERO,
)

# What the passes recognize.
forms(
    "{y} = {x} - {x}.mean(-1, keepdim=True); "
    "{y} = {y} / ({y}.pow(2).mean(-1, keepdim=True) + 0.1).sqrt()",
    "{x} * ({x}.pow(2).mean({d}, keepdim=True) + 0.1).rsqrt() * {like(x)}",
    "{x} * 0.5 * (1 + ({x} / math.sqrt(2)).erf()) + {x} * {x}.sigmoid()",
    "{y} = torch.ones({x[-2]}, {x[-2]}, dtype=torch.bool).triu({pick(1, 1, 2, size())}); "
    "{y} = ({x}.matmul({x}.mT) * {x[-1]} ** -0.5).masked_fill({y}, -inf).softmax(-1).matmul({x})",
    "({x}.matmul({x}.mT) / 8 + {new('f', pick(1, x[-2]), x[-2])}).softmax(-1).matmul({x})",
    "torch.addmm({new('f', x[-1])}, {x}.flatten(0, -2), {new('f', x[-1], x[-1])}, alpha=2)",
    **NORM,
)

# Quantized ops. Results may be a step off, so nothing else reads them.
quantized = "torch.quantize_per_tensor({x}, 0.25, 64, torch.quint8)"
QUANTIZED = {"kinds": "f", "bears": ZERO, "slack": 0.5, "weight": 0.2}
out = "acc_out_ty=quantized_as(torch.quint8, 0.5, 100)"
by_channel = "acc_out_ty=quantized_as(torch.qint8, [0.5] * {x[1]}, [0] * {x[1]}, axis=1)"
forms(
    f"ops.rescale_quantize_per_tensor(input={quantized}, {out}).dequantize()",
    f"torch.ops.quantized.add({quantized}, {quantized}, 0.5, 100).dequantize()",
    f"torch.ops.quantized.cat([{quantized}] * 2, {{d}}, 0.5, 100).dequantize()",
    f"torch.ops.quantized.hardswish({quantized}, 0.5, 100).dequantize()",
    f"torch.ops.quantized.mul({quantized}, {quantized}, 0.5, 100).dequantize()",
    **QUANTIZED,
)
forms(
    f"ops.quantize_per_channel(input={{x}}, {by_channel}).dequantize()",
    f"ops.rescale_quantize_per_channel(input={quantized}, {by_channel}).dequantize()",
    f"ops.quantized_linear(input={quantized}.transpose(1, 3), bias={{w(3)}}, {out}, "
    "weight=torch.quantize_per_tensor({w(3, x[1])}, 0.5, 0, torch.qint8)).dequantize()",
    "ops.quantized_dynamic_linear(input={x}.transpose(1, 3), bias={w(3)}, reduce_range=True, "
    "weight=torch.quantize_per_tensor({w(3, x[1])}, 0.5, 0, torch.qint8))",
    f"ops.quantized_conv2d(input={quantized}, bias={{w(3)}}, {out}, stride=(1, 2), padding=(1, 1), "
    "dilation=(1, 1), groups=1, "
    "weight=torch.quantize_per_tensor({w(3, x[1], 2, 3)}, 0.5, 0, torch.qint8)).dequantize()",
    f"torch.ops.quantized.batch_norm2d({quantized}, {{w(x[1])}}, {{w(x[1])}}, {{w(x[1])}}, "
    "{w(x[1], low=1)}, 1e-5, 0.5, 100).dequantize()",
    **QUANTIZED,
    ranks=(4,),
    fixed=(1,),
)
forms(
    "torch.ops.quantized.embedding_bag_@_rowwise_offsets("
    "torch.ops.quantized.embedding_bag_@_prepack({w(5, 4)}), "
    "{(i := index(5, free()))}, {offsets(i[0])})",
    names="byte 4bit",
    **QUANTIZED,
)
forms(
    "ops.grouped_mm(input={x}, weight={held(3, x[1], pick(1, 20, 70))}, "
    "offs={index(x[0], 3)}.abs().cumsum(0).int())",
    **LAYER,
    ranks=(2,),
    fixed=(1,),
)
