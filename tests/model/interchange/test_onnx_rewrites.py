"""Writing PReLUs as convolutions must not change a graph's results."""

import numpy as np
import onnx
import onnxruntime
import pytest

from vmffl.model.interchange.onnx_rewrites import write_prelus_as_convolutions


@pytest.mark.parametrize(
    ("input_shape", "slope_shape", "is_rewritten"),
    [
        ((2, 4, 4, 4), (4, 1, 1), True),
        ((2, 4, 3, 5), (1, 4, 1, 1), True),
        ((2, 4, 4, 4), (4,), False),  # Along the width.
        ((2, 4, 4, 4), (1, 1, 1), False),
        ((4, 4, 1, 1), (4, 4, 1, 1), False),
        ((4, 4, 4), (4, 1, 1), False),
    ],
)
def test_only_slopes_for_each_channel_are_rewritten(input_shape, slope_shape, is_rewritten):
    random = np.random.default_rng(0)
    graph = f"g (float{list(input_shape)} x) => (float{list(input_shape)} y) {{ y = PRelu(x, slopes) }}"
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 15]> {graph}')
    slopes = random.uniform(-2, 2, slope_shape).astype(np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(slopes, "slopes"))
    write_prelus_as_convolutions(model)

    x = random.normal(size=input_shape).astype(np.float32)
    (y,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x})
    np.testing.assert_allclose(y, np.where(x < 0, slopes * x, x), atol=1e-6)
    assert all(node.op_type != "PRelu" for node in model.graph.node) == is_rewritten
