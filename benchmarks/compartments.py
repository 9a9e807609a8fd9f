"""Accuracy of compartment models on held-out images, and their CPU time.

The arguments select cases. Those on PUMA need its training images in WSI_TRAINING_DATA.
"""

import logging
import os
import time
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import shapely

import wsi
from benchmarks import common
from benchmarks.common import DATA, KIDNEY, PANCREAS, WSI_COMMAND, print_row
from wsi.imaging import raster
from wsi.imaging.boxes import Box
from wsi.imaging.pixel_outlines import trace_mask
from wsi.io import geojson

CLASSES = ("Tumor", "Other")
DRAW_COUNT = 5


def read_puma(directory):
    """Return the manifest, with each image's class indices in `truth`; -1 is unlabelled."""
    table = pd.read_csv(directory / "manifest.csv")
    masks = (cv2.imread(str(directory / name), cv2.IMREAD_GRAYSCALE) for name in table["mask"])
    truth = [np.int8([-1, 1, 1, 0, 1, 1])[mask] for mask in masks]
    return table[["mpp", "patient"]].assign(image=f"{directory}/" + table["image"], truth=truth)


def read_rings():
    directory = DATA / "gleason/rings-fields"
    table = pd.read_csv(directory / "labels.csv")
    masks = (cv2.imread(str(directory / name), cv2.IMREAD_GRAYSCALE) for name in table["mask"])
    truth = [np.int8(mask == 0) for mask in masks]
    return table[["mpp"]].assign(image=f"{directory}/" + table["image"], truth=truth)


def write_annotations(path, polygons_by_class):
    features = [
        geojson.create_feature(shapely.geometry.mapping(shape), "annotation", name, {})
        for name, shape in polygons_by_class.items()
        if shape.area
    ]
    path.write_bytes(geojson.serialize_collection(features))
    return path


def train_model(table, directory):
    """Train on the masks of `table`, as polygons. Return the model's path and the wall seconds."""
    directory.mkdir(parents=True)
    files = [
        write_annotations(
            directory / f"{index}.geojson",
            {name: trace_mask(truth[2::4, 2::4] == k, (4, 4)) for k, name in enumerate(CLASSES)},
        )
        for index, truth in enumerate(table["truth"])
    ]
    table.drop(columns="truth").assign(roi=files).to_csv(directory / "labels.csv", index=False)
    start = time.perf_counter()
    wsi.train("compartments", directory / "labels.csv", directory / "a.model")
    return directory / "a.model", time.perf_counter() - start


def count_pixels(table, model, out):
    """Return the 2 x 2 confusion matrix of the pixels of `table`, and the images for review.

    A pixel in no polygon counts as not tumour.
    """
    results = wsi.segment_compartments(table[["image", "mpp"]], out, model=model, no_report=True)
    confusion = np.zeros(4, np.int64)
    for image, truth in zip(table["image"], table["truth"], strict=True):
        polygons = results[Path(image).stem].table("compartments").query("class_name == 'Tumor'")
        tumor = shapely.multipolygons(polygons["geometry"].to_numpy())
        predicted = ~raster.rasterize_geometry(tumor, Box.from_shape(truth.shape))
        confusion += np.bincount((2 * truth + predicted)[truth >= 0], minlength=4)
    return confusion.reshape(2, 2), int(results.summary["needs_review"].notna().sum())


def compute_dice(confusion):
    return 2 * confusion.diagonal() / (confusion.sum(0) + confusion.sum(1))


def measure_puma(image_count, draw_count):
    scratch = common.reset_scratch_directory(f"compartments-{image_count}")
    training_set = read_puma(Path(os.environ["WSI_TRAINING_DATA"]).resolve() / "puma")
    validation_set, rows = read_puma(DATA / "nuclei/puma-validation"), []
    for seed in range(draw_count):
        sample = training_set.sample(image_count, random_state=seed)
        model, seconds = train_model(sample, scratch / str(seed))
        confusion, review_count = count_pixels(validation_set, model, model.parent / "out")
        rows.append([*compute_dice(confusion), review_count / len(validation_set), seconds])
    print_row(f"PUMA, {image_count} images", *np.mean(rows, 0))
    print_row("its worst draw", *np.min(rows, 0)[:2])
    other_tissue = pd.concat(
        pd.read_csv(path).head(10).assign(image=lambda t, d=path.parent: f"{d}/" + t["image"])
        for path in (
            DATA / "gleason/rings-fields/labels.csv",
            DATA / "gleason/zurich-patches/labels.csv",
        )
    )[["image", "mpp"]]
    summary = wsi.segment_compartments(
        other_tissue, scratch / "other", model=model, no_report=True
    ).summary
    print_row("prostate images sent to review", summary["needs_review"].notna().sum(), len(summary))


def measure_rings():
    """Cross-validate in three folds, each with a third of the cancer fields."""
    scratch, table = common.reset_scratch_directory("compartments-rings"), read_rings()
    table = table.iloc[np.argsort([(truth == 0).mean() for truth in table["truth"]])]
    folds, confusion, review_count = np.arange(len(table)) % 3, 0, 0
    for fold in range(3):
        model, _ = train_model(table[folds != fold], scratch / str(fold))
        counts = count_pixels(table[folds == fold], model, model.parent / "out")
        confusion, review_count = confusion + counts[0], review_count + counts[1]
    print_row("RINGS, 12 images", *compute_dice(confusion), review_count / len(table))


def measure_speed():
    """Time training and prediction on whole slides, with two arbitrary halves as classes."""
    scratch = common.reset_scratch_directory("compartments-speed")
    scratch.mkdir()
    for path in (PANCREAS, KIDNEY):
        slide, model = wsi.open_slide(path), scratch / f"{path.stem}.model"
        halves = [
            shapely.box(0, k * slide.height / 2, slide.width, (k + 1) * slide.height / 2)
            for k in (0, 1)
        ]
        file = write_annotations(scratch / "a.geojson", dict(zip(CLASSES, halves, strict=True)))
        pd.DataFrame({"image": [path], "roi": [file]}).to_csv(scratch / "a.csv", index=False)
        training = "train", "compartments", scratch / "a.csv", "-o", model
        print_row(path.stem, "train", common.measure_command(*WSI_COMMAND, *training))
        for name, *options in (["compartments", "--model", model], ["nuclei"]):
            runs = [
                common.measure_command(
                    *WSI_COMMAND, name, path, "-o", scratch / f"{path.stem}-{name}-{i}", *options
                )
                for i in range(3)
            ]
            print_row(path.stem, name, min(runs, key=lambda usage: usage.cpu_s))


def main():
    logging.getLogger("wsi").setLevel(logging.ERROR)
    cases = {
        "puma-10": lambda: measure_puma(10, DRAW_COUNT),
        "puma-163": lambda: measure_puma(163, 1),
        "rings": measure_rings,
        "speed": measure_speed,
    }
    for name in common.select_cases(cases):
        cases[name]()


if __name__ == "__main__":
    main()
