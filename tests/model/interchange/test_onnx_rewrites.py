"""A rewrite for speed must not change a graph's results."""

import numpy as np
import onnx
import onnxruntime
import pytest

from vmffl.model.interchange.onnx_rewrites import batch_the_last_layer, write_prelus_as_convolutions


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


@pytest.mark.parametrize("opset", [11, 21])  # Those of SFace's two files.
@pytest.mark.parametrize("count", [1, 5])
def test_a_graph_of_one_image_gives_the_same_rows_for_a_batch(opset, count):
    random = np.random.default_rng(0)
    graph = """g (float[1, 3, 4, 5] x) => (float[1, 6] y) {
        mean = ReduceMean(x)
        centred = Sub(x, mean)
        maps = Conv(centred, kernel)
        row = Flatten(maps)
        product = Gemm(row, matrix, bias)
        y = Tanh(product)
    }"""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}]> {graph}')
    for name, shape in ("kernel", (2, 3, 1, 1)), ("matrix", (40, 6)), ("bias", (6,)):
        values = random.normal(0, 0.3, shape).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    images = random.normal(size=(count, 3, 4, 5)).astype(np.float32)
    original = onnxruntime.InferenceSession(model.SerializeToString())
    wanted = np.concatenate([original.run(None, {"x": image[None]})[0] for image in images])

    batch_the_last_layer(model)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    (found,) = session.run(None, {session.get_inputs()[0].name: images})
    np.testing.assert_allclose(found, wanted, atol=1e-6)
