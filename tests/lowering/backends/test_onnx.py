"""The .onnx file, as another runtime sees it."""

import onnx
import onnxruntime
import pytest
import torch
from torch import nn

from acc.errors import GuardError, UnsupportedOpError, UsageError
from lowering import lower
from lowering.backends.onnx import files
from tests.support import zoo
from tests.support.hazard_harness import module_of
from tests.support.models import image, small_cnn


def run(path, **inputs):
    onnx.checker.check_model(path, full_check=True)
    session = onnxruntime.InferenceSession(path)
    results = session.run(None, {name: x.numpy() for name, x in inputs.items()})
    return {
        o.name: torch.from_numpy(r) for o, r in zip(session.get_outputs(), results, strict=True)
    }


@torch.no_grad()
def test_a_file_has_the_models_names_and_symbolic_sizes(tmp_path):
    model, args, kwargs = zoo.build("hf/bert")
    dims = zoo.batch_dims(model, args, kwargs)
    lower(model, args, sample_kwargs=kwargs, backend="onnx", dynamic_shapes=dims).export(
        tmp_path / "m.onnx"
    )
    first = onnx.load(tmp_path / "m.onnx").graph.input[0]
    assert (first.name, first.type.tensor_type.shape.dim[0].dim_param) == ("input_ids", "batch")
    _, kwargs = zoo.inputs("hf/bert", 3, seed=1)
    torch.testing.assert_close(
        run(tmp_path / "m.onnx", **kwargs), dict(model(**kwargs)), atol=1e-4, rtol=0
    )


@torch.no_grad()
def test_large_weights_go_beside_the_file(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_INLINE_BYTES", 1000)
    model, x = small_cnn(), image()
    lower(model, x, backend="onnx").export(tmp_path / "m.onnx")
    assert (tmp_path / "m.onnx").stat().st_size < 5000 and len(list(tmp_path.iterdir())) == 2
    torch.testing.assert_close(run(tmp_path / "m.onnx", input=x)["output"], model(x))


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda self, x: x + 1 if x.sum() > 0 else x - 1, "guard or check on a tensor's value"),
        (lambda self, x: self.total.add_(x) * 2, "changes total in place"),
        (lambda self, x: x.digamma(), "digamma would run in PyTorch"),
    ],
)
def test_what_a_file_cannot_hold_is_refused_by_name(forward, message, tmp_path):
    lowered = lower(
        module_of(forward, total=nn.Buffer(torch.zeros(3))), torch.ones(3), backend="onnx"
    )
    with pytest.raises(UnsupportedOpError, match=message):
        lowered.export(tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir())


def test_another_backend_has_no_file(tmp_path):
    with pytest.raises(UsageError, match='backend="onnx"'):
        lower(torch.sin, torch.ones(2), backend="reference").export(tmp_path / "m.onnx")


def test_a_file_keeps_the_guards_on_sizes(tmp_path):
    def model(x, y, z):
        return x.view(-1, 2).sum(), x + y, z * 2

    n, m = torch.export.Dim("n", min=2, max=8), torch.export.Dim("m")
    sample, dims = [torch.ones(4), torch.ones(4), torch.ones(5)], [{0: n}, {0: n}, {0: 2 * m + 1}]
    lowered = lower(model, sample, backend="onnx", dynamic_shapes=dims)
    lowered.export(tmp_path / "m.onnx")
    assert (
        run(tmp_path / "m.onnx", x=torch.ones(8), y=torch.ones(8), z=torch.ones(9))["output_0"] == 8
    )
    for lengths in [(10, 10, 5), (0, 0, 5), (4, 1, 5), (4, 4, 6)]:
        call = dict(zip("xyz", map(torch.ones, lengths), strict=True))
        with pytest.raises(GuardError):
            lowered(**call)
        with pytest.raises(Exception, match="Check"):
            run(tmp_path / "m.onnx", **call)
