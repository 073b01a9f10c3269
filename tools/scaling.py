"""Time tracing, passes and partitioning on a graph of 2,000 nodes and one of 20,000."""

import time
import warnings

import torch
from torch import Tensor, nn

from acc import acc_ops, acc_tracer
from lowering import lower


class Block(nn.Module):
    """Foldable and fusable layers, a view, writes, and an op to cut the partition at."""

    def __init__(self) -> None:
        super().__init__()
        self.linear, self.norm = nn.Linear(8, 8), nn.BatchNorm1d(8)

    def forward(self, x: Tensor) -> Tensor:
        h = self.norm(self.linear(x))
        h += x
        h.view(x.shape[0], 2, 4)[:, 0].mul_(0.5)
        return h.relu_().sin()


def seconds(blocks: int) -> float:
    model, inputs = nn.Sequential(*(Block() for _ in range(blocks))).eval(), [torch.randn(2, 8)]
    nodes = len(acc_tracer.trace(model, inputs).graph.nodes)
    times = []
    for _ in range(2):
        start = time.process_time()
        lower(model, inputs, backend="reference", verify=False, leave_to_pytorch=[acc_ops.sin])
        times.append(time.process_time() - start)
    print(f"{nodes} nodes: {min(times):.2f} s")
    return min(times)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    small, large = seconds(106), seconds(1060)
    print(f"{large / small:.1f} times as long")
