"""Tests that the Winograd kernels reproduce onnxruntime's outputs exactly."""

from functools import partial

import numpy as np
import pytest
from scipy import signal

from wsi import models
from wsi.models import runtime, winograd
from wsi.models.winograd import layers, packing

pytestmark = pytest.mark.skipif(not winograd.is_supported(), reason="the processor lacks AVX2")


def load_network(stage):
    model = models.load_bundled_model(stage)
    return model.extract_submodel("network") if stage == "grade" else model


@pytest.mark.parametrize(
    ("stage", "shape"),
    [
        ("nuclei", (8, 8)),
        ("nuclei", (200, 328)),
        ("vessels", (16, 8)),
        ("vessels", (208, 168)),
        ("encoder", (16, 48)),
        ("encoder", (256, 256)),
        ("grade", (16, 16)),
        ("grade", (176, 112)),
    ],
)
def test_outputs_equal_onnxruntime(stage, shape):
    model, rng = load_network(stage), np.random.default_rng(0)
    session = runtime.open_session(model.arrays["onnx"].tobytes())
    network = winograd.Network(model.get_array_group("layers"))
    noise = rng.integers(0, 256, (*shape, 4), np.uint8)
    blobs = noise[::8, ::8].repeat(8, 0).repeat(8, 1)
    for image in noise, blobs, blobs // 3, np.full_like(noise, 255):
        expected = session.run(None, {session.get_inputs()[0].name: image[None]})
        for actual, expected_batch in zip(network(image), expected, strict=True):
            np.testing.assert_array_equal(actual, expected_batch[0])


@pytest.mark.parametrize("stage", ["grade", "encoder"])
def test_batch_outputs_equal_onnxruntime(stage, monkeypatch):
    model, rng = load_network(stage), np.random.default_rng(0)
    session = runtime.open_session(model.arrays["onnx"].tobytes())
    shapes = [(176, 176), (16, 48), (64, 192), (272, 16), (48, 64), (128, 96), (16, 16), (32, 80)]
    images = [rng.integers(0, 256, (*shape, 4), np.uint8) for shape in shapes]
    network = winograd.Network(model.get_array_group("layers"))
    # The first call packs the weights, so that only images get the random initial values.
    network.run_batch(images[-1:])
    monkeypatch.setattr(packing, "allocate_aligned", partial(rng.integers, 0, 256))
    for image, actual in zip(images, network.run_batch(images), strict=True):
        expected = session.run(None, {session.get_inputs()[0].name: image[None]})[0][0]
        np.testing.assert_array_equal(actual, expected)
    with pytest.raises(ValueError, match="multiples of the stride 16"):
        network.run_batch([images[0][:24]])


@pytest.mark.parametrize("stage", ["nuclei", "vessels", "encoder", "grade"])
def test_masked_outputs_equal_unmasked_outputs(stage, monkeypatch):
    network = winograd.Network(load_network(stage).get_array_group("layers"))
    rng = np.random.default_rng(0)
    image = rng.integers(0, 256, (320, 256, 4), np.uint8)
    mask = rng.random((20, 16)) < 0.02
    mask[0, 0] = mask[-1, -1] = True
    expected = network(image)
    # Otherwise the skipped pixels may hold correct values from the previous call.
    monkeypatch.setattr(packing, "allocate_aligned", partial(rng.integers, 0, 256))
    for actual, expected_output in zip(network(image, mask), expected, strict=True):
        is_defined = mask.repeat(len(actual) // 20, 0).repeat(actual.shape[1] // 16, 1)
        np.testing.assert_array_equal(actual[is_defined], expected_output[is_defined])
        assert (actual != expected_output).any()


@pytest.mark.parametrize(("inputs", "max_weight"), [(224, 64), (240, 64), (20, 16), (20, 43)])
def test_convolution_is_exact_at_overflow_limits(inputs, max_weight):
    """Check layers within the Winograd limits and above `MAX_SUM`, and runs of several lengths."""
    rng = np.random.default_rng(0)
    weights = rng.choice(np.int8([-max_weight, max_weight]), (3, inputs, 3, 3))
    weights[0], weights[1] = max_weight, -max_weight
    image = rng.choice(np.uint8([0, 255]), (9, 14, 1)).repeat(inputs, 2)
    image[:4, :4] = 255
    scale = np.float32(2.0 ** -np.ceil(np.log2(inputs * 9 * max_weight * 2)))
    settings = {"zero": 128, "stride": [1, 1], "padding": [1, 1]}
    layer = layers.Convolution([0], weights, np.zeros(3, np.int32), np.full(3, scale), **settings)
    source = layers.clear_margin(layers.allocate_padded(*image.shape))
    source[layers.INTERIOR] = image
    mask = np.ones(image.shape[:2], np.uint8)
    padded = np.pad(image.astype(np.int64), ((1, 1), (1, 1), (0, 0)))
    sums = np.dstack(
        [signal.correlate(padded, kernel.transpose(1, 2, 0), "valid") for kernel in weights]
    )
    expected = (np.rint(sums.astype(np.float32) * scale) + 128).clip(0, 255)
    np.testing.assert_array_equal(layers.remove_margin(layer(mask, source), 3), expected)


def test_bundled_layers_match_bundled_graph():
    pytest.importorskip("onnx")
    from wsi.models.winograd.from_onnx import extract_layer_arrays

    for model in map(load_network, ("nuclei", "vessels", "encoder", "grade")):
        expected = extract_layer_arrays(model.arrays["onnx"].tobytes())
        np.testing.assert_equal(model.get_array_group("layers"), expected)


@pytest.mark.parametrize(
    "corrupt_arrays",
    [
        {"2/padding": [9, 9]},
        {"2/bias": [0]},
        {"4/sources": [1]},
        {"9/sources": [4, 4]},
        {"2/weights": np.full((32, 16, 3, 3), 65, np.int8)},
    ],
)
def test_network_rejects_corrupt_layers(corrupt_arrays):
    arrays = models.load_bundled_model("nuclei").get_array_group("layers") | {
        name: np.array(values) for name, values in corrupt_arrays.items()
    }
    with pytest.raises(ValueError, match="network"):
        winograd.Network(arrays)(np.zeros((16, 16, 4), np.uint8))
