import cv2
import numpy as np
import pytest
import shapely
from PIL import Image

import wsi
from tests.helpers import write_regions
from wsi.training.encoder.batches import HEATMAP_STRIDE, BatchDataset
from wsi.training.encoder.examples import Example, read_examples


def create_example(side):
    """Return an image with nuclei of class 1, whose darker right half has tissue class 1."""
    rgb, tissue = np.full((side, side, 3), 240, np.uint8), np.ones((side, side), np.uint8)
    rgb[:, side // 2 :], tissue[:, side // 2 :] = (200, 120, 190), 2
    centers = np.mgrid[10 : side - 5 : 30, 10 : side - 5 : 30].reshape(2, -1).T
    for center in centers.tolist():
        cv2.circle(rgb, center, 5, (40, 20, 90), cv2.FILLED)
    nuclei = np.c_[centers + 0.5, np.ones(len(centers))]
    return Example(rgb, 0, False, nuclei, tissue, "skin")


@pytest.mark.parametrize("side", [86, 300], ids=["mosaic", "whole"])
def test_targets_follow_the_augmented_image(side):
    batch = BatchDataset([create_example(side)], [1], (2, 2), batch_size=8, seed=0)[0]
    darkness = batch.darkness[:, 2::HEATMAP_STRIDE, 2::HEATMAP_STRIDE, 0]
    assert np.corrcoef(darkness.ravel(), batch.nuclei[..., 1].ravel())[0, 1] > 0.6
    assert not batch.nuclei[..., 0].any()
    np.testing.assert_allclose(batch.tissue.sum(-1), 1)
    assert (
        np.corrcoef(batch.darkness[..., 0].ravel(), batch.normalized[..., 0].ravel())[0, 1] < -0.6
    )
    np.testing.assert_array_equal(batch.organ, np.ones((8, 10, 10, 1)))
    cells = np.median(batch.darkness[..., 1].reshape(8, 10, 16, 10, 16), (2, 4))
    assert np.corrcoef(cells.ravel(), batch.tissue[..., 1].ravel())[0, 1] > 0.6


def test_stain_and_organ_ignore_case(working_directory):
    Image.fromarray(create_example(86).rgb).save("a.png")
    (working_directory / "a.csv").write_text("image,stain,organ\na.png,DAB,Skin\na.png,dab,skin")
    examples, _ = read_examples(["a.csv"], [], 0.75)
    assert [(e.is_counterstain, e.organ) for e in examples] == [(True, "skin")] * 2


def test_trained_encoder_serves_a_compartment_model(working_directory):
    pytest.importorskip("torch", reason='needs the "train" extra')
    example = create_example(300)
    Image.fromarray(example.rgb).save("a.png")
    Image.fromarray(example.tissue).save("mask.png")
    points = "".join(f"{x},{y},Round\n" for x, y, _ in example.nuclei)
    (working_directory / "points.csv").write_text(f"x,y,class\n{points}")
    (working_directory / "a.csv").write_text(
        "image,mpp,labels,tissue,tissue_mask\na.png,0.75,points.csv,pale|dark,mask.png\na.png,0.75,,,\n"
    )
    options = {"steps": 1, "batch_size": 2, "workers": 1}
    with pytest.raises(wsi.UsageError, match="'round' is not in classes"):
        wsi.train("encoder", "a.csv", "encoder.model", **options)
    with pytest.raises(wsi.UsageError, match="classes lists 'Round' in two classes"):
        wsi.train("encoder", "a.csv", "encoder.model", classes="oval=round,Round", **options)
    encoder = wsi.train(
        "encoder", "a.csv", "encoder.model", classes="round", licence="Ours.", **options
    )
    regions = ("Top", shapely.box(150, 0, 300, 140)), ("Bottom", shapely.box(150, 160, 300, 300))
    write_regions(working_directory / "a.geojson", *regions)
    model = wsi.train("compartments", "a.geojson", "a.model", model="encoder.model", mpp=0.75)
    assert model.extract_submodel("network").digest == encoder.digest
    assert model.card.licence.endswith("Its encoder: Ours.")
