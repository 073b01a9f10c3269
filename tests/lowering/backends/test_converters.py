"""Every converter of the built-in backends, through the kit that plug-ins use."""

from lowering.testing import converter_tests

test_reference = converter_tests("reference")
test_cpu = converter_tests("cpu")
test_onnx = converter_tests("onnx")
test_cuda = converter_tests("cuda")
