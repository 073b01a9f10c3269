import torch
from acc_openvino import backend

from acc import acc_ops
from lowering.testing import converter_tests

test_converters = converter_tests(
    backend,
    samples={
        acc_ops.gather: [
            {"input": torch.randn(2, 5), "dim": 1, "index": torch.tensor([[4, 0], [1, 1]])}
        ]
    },
    waive={
        "NaN": "OpenVINO's kernels flush or skip it",
        "infinity": "OpenVINO's kernels clamp it",
    },
)
