"""Encoders, annotations, manifests and image sets for the speed and growth benchmarks."""

from functools import cache

import numpy as np
import onnx
import pandas as pd
import shapely
from onnx import TensorProto, helper, numpy_helper
from PIL import Image

from benchmarks import inputs
from benchmarks.common import DATA, reset_scratch_directory
from benchmarks.compartments import write_annotations

VECTOR_LENGTH = 1024
PATTERN_PX = 2048


def create_input_directory(name):
    (directory := reset_scratch_directory(f"inputs/{name}")).mkdir(parents=True)
    return directory


@cache
def write_encoder():
    """Return an ONNX encoder that takes almost no time: a linear map of the mean color."""
    weights = np.random.default_rng(0).random((3, VECTOR_LENGTH), np.float32)
    graph = helper.make_graph(
        [
            helper.make_node("ReduceMean", ["images"], ["means"], axes=[2, 3], keepdims=0),
            helper.make_node("MatMul", ["means", "weights"], ["vectors"]),
        ],
        "encoder",
        [helper.make_tensor_value_info("images", TensorProto.FLOAT, ["n", 3, "y", "x"])],
        [helper.make_tensor_value_info("vectors", TensorProto.FLOAT, ["n", VECTOR_LENGTH])],
        [numpy_helper.from_array(weights, "weights")],
    )
    path = create_input_directory("encoder") / "encoder.onnx"
    onnx.save(
        helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 17)]), path
    )
    return path


@cache
def write_compartment_labels(slide_count):
    """Return a manifest of slides on which the halves of the repeated pattern are two classes."""
    directory, half = create_input_directory(f"labels-{slide_count}"), PATTERN_PX // 2
    halves = {"Tumor": shapely.box(0, 0, half, 8192), "Other": shapely.box(half, 0, 2 * half, 8192)}
    annotations = write_annotations(directory / "labels.geojson", halves)
    # Their heights differ, so that they are not copies of one slide.
    slides = [
        inputs.build_repeated_slide(
            f"annotated-{index}", inputs.load_dense_nuclei_pattern, (8192 + index, 8192)
        )
        for index in range(slide_count)
    ]
    pd.DataFrame({"image": slides, "roi": annotations}).to_csv(directory / "a.csv", index=False)
    return directory / "a.csv"


@cache
def write_section_manifest(pair_count):
    """Return a manifest of `pair_count` crops of an immunostain, with the H&E as reference."""
    directory = create_input_directory(f"sections-{pair_count}")
    fixed, moving = (DATA / f"serial/images/lesion3-5pc-{stain}.jpg" for stain in ("He", "CD31"))
    image, paths = Image.open(moving), [directory / f"{i}.png" for i in range(pair_count)]
    for index, path in enumerate(paths):
        image.crop((index, index, *image.size)).save(path)
    mpp = pd.read_csv(DATA / "serial/manifest.csv", index_col="image").mpp[f"images/{fixed.name}"]
    rows = {"image": [fixed, *paths], "reference": [None, *[fixed] * pair_count], "mpp": mpp}
    pd.DataFrame(rows).to_csv(directory / "a.csv", index=False)
    return directory / "a.csv"


@cache
def write_vessel_images(count):
    """Return a directory of `count` JPEG images of 512 x 512 pixels of the CD34 slide."""
    directory, rgb = create_input_directory(f"{count}-fields"), inputs.load_kidney_pattern()
    for index, (y, x) in enumerate(np.random.default_rng(0).integers(0, 512, (count, 2))):
        image = Image.fromarray(rgb[y : y + 512, 3 * x : 3 * x + 512])
        image.save(directory / f"{index}.jpg", dpi=(50800, 50800), quality=90)
    return directory
