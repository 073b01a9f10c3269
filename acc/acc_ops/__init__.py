"""The canonical ops. Each is a keyword-only function that runs in eager PyTorch."""

from acc.acc_ops.activations import *
from acc.acc_ops.attention import *
from acc.acc_ops.convolution import *
from acc.acc_ops.creation import *
from acc.acc_ops.distances import *
from acc.acc_ops.effects import *
from acc.acc_ops.fused import *
from acc.acc_ops.indexing import *
from acc.acc_ops.movement import *
from acc.acc_ops.narrow_convolution import *
from acc.acc_ops.narrow_weights import *
from acc.acc_ops.normalization import *
from acc.acc_ops.pointwise import *
from acc.acc_ops.pooling import *
from acc.acc_ops.products import *
from acc.acc_ops.quantized import *
from acc.acc_ops.recurrent import *
from acc.acc_ops.reductions import *
from acc.acc_ops.scalars import *
from acc.acc_ops.selection import *
from acc.acc_ops.spectral import *
from acc.acc_ops.views import *
from acc.acc_ops.whole import *
from acc.ir.registry import OPS as _OPS

__all__ = sorted(op.name for op in _OPS.values())
