"""The functions of torch and torchvision that a file may call, though they are no acc ops.

Each only computes tensors from its arguments. A file's name for one is a key of this table, and is
never looked up anywhere else. Names may be added, and never removed.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from acc.ir.registry import SPELLINGS
from acc.torch_private import qualified_op_name

Target = tuple[str, Any]  # a node's `op` and `target`

_NAMESPACES = {
    "torch": torch,
    "F": F,
    "fft": torch.fft,
    "linalg": torch.linalg,
    "special": torch.special,
}
# Besides the spellings of acc ops, which run in PyTorch with arguments that their op lacks.
_NAMES = {
    "torch": """
        acosh addbmm addcdiv addmv addr adjoint aminmax angle arccosh arcsinh arctanh argwhere asinh
        atanh atleast_3d bartlett_window bernoulli bilinear bincount binomial bitwise_left_shift
        bitwise_right_shift blackman_window block_diag broadcast_tensors bucketize cartesian_prod
        cdist celu channel_shuffle cholesky_inverse cholesky_solve column_stack combinations complex
        conj conj_physical conv_tbc copysign corrcoef cosine_similarity count_nonzero cov cross
        cummin cumulative_trapezoid deg2rad det diag diag_embed diagflat diagonal_scatter digamma
        dist dot dsplit dstack erfc erfinv exp2 fake_quantize_per_channel_affine
        fake_quantize_per_tensor_affine fliplr flipud float_power fmax fmin frac frexp gcd ger
        gradient gru_cell hamming_window hann_window hardshrink heaviside histogram histogramdd
        hsplit hstack hypot i0 igamma igammac imag index_fill index_reduce inner inverse isclose
        isin isneginf isposinf isreal istft kaiser_window kron kthvalue lcm ldexp lerp lgamma
        logaddexp logaddexp2 logcumsumexp logdet logit logspace lstm_cell masked_select matrix_exp
        matrix_power median mode msort multinomial mv mvlgamma nanmean nanmedian nanquantile nansum
        nextafter nonzero_static normal pairwise_distance pdist pinverse pixel_unshuffle poisson
        polygamma positive put quantile rad2deg randint randint_like randperm ravel renorm
        resolve_conj resolve_neg rnn_relu rnn_relu_cell rnn_tanh rnn_tanh_cell rot90 select_scatter
        selu sgn signbit sinc slice_scatter slogdet std_mean stft svd take take_along_dim tensordot
        threshold trace trapezoid triu_indices unique unique_consecutive unravel_index vander
        var_mean vdot vsplit vstack xlogy""",
    "F": """
        adaptive_max_pool1d adaptive_max_pool1d_with_indices adaptive_max_pool2d_with_indices
        adaptive_max_pool3d adaptive_max_pool3d_with_indices affine_grid binary_cross_entropy
        binary_cross_entropy_with_logits celu cosine_embedding_loss cross_entropy gumbel_softmax
        huber_loss kl_div l1_loss local_response_norm lp_pool1d lp_pool2d lp_pool3d
        max_pool1d_with_indices max_pool2d_with_indices max_pool3d_with_indices max_unpool1d
        max_unpool2d max_unpool3d mse_loss nll_loss rrelu selu smooth_l1_loss softmin softshrink
        softsign tanhshrink threshold""",
    "fft": """
        fft fft2 fftfreq fftn fftshift hfft hfft2 hfftn ifft ifft2 ifftn ifftshift ihfft ihfft2
        ihfftn irfft irfft2 irfftn rfft rfft2 rfftfreq rfftn""",
    "linalg": """
        cholesky cholesky_ex cond cross det diagonal eig eigh eigvals eigvalsh householder_product
        inv inv_ex lstsq lu lu_factor matmul matrix_exp matrix_norm matrix_power matrix_rank
        multi_dot norm pinv qr slogdet solve solve_ex solve_triangular svd svdvals tensorinv
        tensorsolve vander vecdot vector_norm""",
    "special": """
        airy_ai bessel_j0 bessel_j1 bessel_y0 bessel_y1 digamma entr erfc erfcx erfinv exp2 gammainc
        gammaincc gammaln i0 i0e i1 i1e log_ndtr logit logsumexp multigammaln ndtr ndtri polygamma
        psi sinc xlog1py xlogy zeta""",
}
_TORCHVISION = [
    f"torchvision.{name}"
    for name in "deform_conv2d nms ps_roi_align ps_roi_pool roi_align roi_pool".split()
]


def name_of(node: fx.Node) -> str | None:
    """A file's name for what a node calls, if it is in the table."""
    if (qualified := qualified_op_name(node.target)) in _TORCHVISION:
        return qualified
    return next((name for name, each in _table().items() if each == (node.op, node.target)), None)


def target_named(name: str) -> Target | None:
    """Raises ImportError if it needs torchvision, and that is missing."""
    if name not in _TORCHVISION:
        return _table().get(name)
    importlib.import_module("torchvision")  # which registers its ops
    return "call_function", getattr(torch.ops.torchvision, name.partition(".")[2])


@functools.cache
def _table() -> dict[str, Target]:
    """Of those that this release of torch has, each with its method and its in-place form."""
    table: dict[str, Target] = {}
    for space, listed in _listed():
        if callable(getattr(_NAMESPACES[space], listed, None)):
            for name in (listed, f"{listed}_"):
                if function := getattr(_NAMESPACES[space], name, None):
                    table[f"{space}.{name}"] = "call_function", function
                if space == "torch" and callable(getattr(Tensor, name, None)):
                    table[f"Tensor.{name}"] = "call_method", name
    return table


def _listed() -> Iterator[tuple[str, str]]:
    for space, names in _NAMES.items():
        yield from ((space, name) for name in names.split())
    for spelling in SPELLINGS:
        given, _, name = spelling.rpartition(".")
        for space in [given] if given else ["torch", "F"]:
            if space in _NAMESPACES and not name.startswith("_"):
                yield space, name
