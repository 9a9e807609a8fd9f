"""The pooling of ONNX outputs, for the layouts that exporters write."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import wsi
from wsi.analyses.embeddings.interface import check_vectors
from wsi.analyses.embeddings.onnx_encoder import OnnxEncoder

IMAGES = np.random.default_rng(0).integers(0, 256, (3, 8, 8, 3), np.uint8)


def write_graph(path, operators, shape):
    """Write a graph that casts uint8 images, and applies each (type, attributes) of `operators`."""
    operators = [("Cast", {"to": TensorProto.FLOAT}), *operators]
    graph = helper.make_graph(
        [
            helper.make_node(name, [f"t{index}"], [f"t{index + 1}"], **attributes)
            for index, (name, attributes) in enumerate(operators)
        ],
        "encoder",
        [helper.make_tensor_value_info("t0", TensorProto.UINT8, shape)],
        [helper.make_tensor_value_info(f"t{len(operators)}", TensorProto.FLOAT, None)],
    )
    opsets = [helper.make_opsetid("", 17)]
    onnx.save(helper.make_model_gen_version(graph, opset_imports=opsets), path)
    return path


@pytest.mark.parametrize("batch_size", ["n", 1, 2])
@pytest.mark.parametrize("image_count", [1, 3])
@pytest.mark.parametrize(
    "operators",
    [
        [],
        [("Transpose", {"perm": [0, 2, 3, 1]})],
        [("GlobalAveragePool", {})],
        [("GlobalAveragePool", {}), ("Squeeze", {})],
    ],
    ids=["channels_first", "channels_last", "pooled", "squeezed"],
)
def test_output_is_pooled_to_one_value_per_channel(tmp_path, operators, image_count, batch_size):
    path = write_graph(tmp_path / "a.onnx", operators, (batch_size, 3, 8, 8))
    images = IMAGES[:image_count]
    np.testing.assert_allclose(OnnxEncoder.from_location(path)(images), images.mean((1, 2)))


def test_squeezed_output_of_a_callable_is_accepted_for_one_image():
    assert check_vectors(np.ones(5), 1).shape == (1, 5)
    with pytest.raises(TypeError, match="one vector per image"):
        check_vectors(np.ones(5), 5)


def test_checkpoint_and_grayscale_graph_are_rejected(tmp_path):
    with pytest.raises(wsi.UsageError, match="is a checkpoint; export it to ONNX"):
        OnnxEncoder.from_location(tmp_path / "weights.pth")
    encoder = OnnxEncoder.from_location(write_graph(tmp_path / "a.onnx", [], ("n", 1, 8, 8)))
    with pytest.raises(ValueError, match="not 3 color channels"):
        encoder(IMAGES)
