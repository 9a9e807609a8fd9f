"""End-to-end tests of `wsi.train` for each model stage."""

import cv2
import numpy as np
import pytest
import shapely
import tifffile
from PIL import Image

import wsi
from tests.helpers import ROOT, write_regions
from wsi import models
from wsi.imaging import stains
from wsi.phantoms import canvas
from wsi.phantoms.prostate import generate_prostate_phantom
from wsi.phantoms.vessels import generate_vessel_phantom
from wsi.training.vessels import classifiers
from wsi.training.vessels.outlines import segment_marked_vessels
from wsi.vessels import evidence
from wsi.vessels.evaluation import MarkedField


def test_train_colors_from_regions(tmp_path, client):
    rgb = np.empty((100, 400, 3), np.uint8)
    color_by_class = {
        "Background": (245, 245, 245),
        "blue": (90, 90, 170),
        "DAB": (40, 110, 60),
        "red": (200, 60, 90),
    }
    rgb[:] = np.repeat(list(color_by_class.values()), 100, 0)
    Image.fromarray(rgb + np.random.default_rng(0).integers(0, 9, rgb.shape, np.uint8)).save(
        tmp_path / "a.png"
    )
    write_regions(
        tmp_path / "a.geojson",
        *(
            (name, shapely.box(100 * i + 5, 5, 100 * i + 95, 95))
            for i, name in enumerate(color_by_class)
        ),
    )
    model = wsi.train("colors", tmp_path, tmp_path / "colors.model", mpp=0.5)
    assert model.card.scores["cross_validated_accuracy"] > 0.99
    assert (
        model.arrays["classes"][11, 28, 16]
        == 4
        != models.load_bundled_model("colors").arrays["classes"][11, 28, 16]
    )
    with pytest.raises(wsi.UsageError, match="uses none"):
        wsi.segment_nuclei(
            tmp_path / "a.png", tmp_path / "out", model=tmp_path / "colors.model", client=client
        )
    with pytest.raises(wsi.UsageError, match="exists"):
        wsi.train("colors", tmp_path, tmp_path / "colors.model", mpp=0.5)


def test_train_angiogenesis_from_points(ihc_slide, ihc_phantom, tmp_path, monkeypatch):
    # Subsample the hyperparameter grid to save time; the search is the same.
    monkeypatch.setattr(
        classifiers, "_GRID", {k: grid[::4] for k, grid in classifiers._GRID.items()}
    )
    corners = np.mgrid[0:2700:300, 0:3300:300].reshape(2, -1).T
    labels = ihc_phantom.label_subimages(corners, 300)
    rows = [
        f"{ihc_slide},{x + 150},{y + 150},{['negative', 'positive'][k]}"
        for (y, x), k in zip(corners, labels, strict=True)
        if k >= 0
    ]
    (tmp_path / "points.csv").write_text("\n".join(["image,x,y,label", *rows]))
    scores = wsi.train(
        "angiogenesis", tmp_path / "points.csv", tmp_path / "svm.model", folds=4, repeats=2
    ).card.scores
    assert scores["f"] > 0.9
    assert next(iter(scores["information_gain_bits"])).startswith("gamma")


def test_train_nuclei_fine_tunes_bundled_network(data_directory, tmp_path, short_calibration):
    directory = data_directory / "nuclei/monuseg-train"
    rows = [
        f"{directory}/images/{name}.jpg,{directory}/truth/{name}.{suffix},0.252"
        for name, suffix in (
            ("TCGA-B0-5711-01Z-00-DX1", "labels.png"),
            ("TCGA-B0-5710-01Z-00-DX1", "geojson"),
        )
    ]
    (tmp_path / "labels.csv").write_text("\n".join(["image,labels,mpp", *rows]))
    model = wsi.train("nuclei", tmp_path / "labels.csv", tmp_path / "n.model", steps=2)
    assert model.card.settings["classes"] == ["epithelial", "inflammatory", "stromal"]
    assert model.card.scores["held_out"]["pq"] > 0.5
    assert "non-commercial" in model.card.licence
    assert not np.array_equal(
        model.arrays["onnx"], models.load_bundled_model("nuclei").arrays["onnx"]
    )
    rgb = generate_prostate_phantom("3", (300, 300), 0)
    assert len(wsi.nuclei.segment(rgb, source_mpp=0.5, model=tmp_path / "n.model")) > 50


def test_train_nuclei_learns_custom_types_from_points(tmp_path, client, short_calibration):
    rng, rows = np.random.default_rng(0), ["x;y;Class"]
    hematoxylin = np.full((400, 400), 0.05, np.float32)
    for x, y in np.mgrid[20:400:30, 20:400:30].reshape(2, -1).T.tolist():
        name, axes = [("CD8+", (6, 6)), ("CD8-", (13, 4))][rng.integers(2)]
        canvas.fill_polygon(
            hematoxylin, canvas.create_ellipse(np.array([x, y]), axes, rng.uniform(0, 3)), 0.8
        )
        rows.append(f"{x};{y};{name}")
    layers = [(hematoxylin, stains.HEMATOXYLIN), (np.full_like(hematoxylin, 0.25), stains.EOSIN)]
    canvas.save_slide(tmp_path / "a.tif", canvas.render_rgb(layers, rng))
    (tmp_path / "a.csv").write_text("\n".join(rows))
    (labels := tmp_path / "labels.csv").write_text("image,points,patient\na.tif,a.csv,P1")
    with pytest.raises(wsi.UsageError, match=r"'cd4' has fewer than 10.*cd8\+"):
        wsi.train("nuclei", labels, tmp_path / "n.model", classes="CD8+,CD4")
    model = wsi.train("nuclei", labels, tmp_path / "n.model", steps=16, rate=0.002, holdout=0.24)
    assert model.card.scores["held_out"]["type_accuracy"] > 0.9
    results = wsi.segment_nuclei(
        labels, tmp_path / "out", model=tmp_path / "n.model", client=client, no_report=True
    )
    positive_count = sum("CD8+" in row for row in rows)
    assert results.patients["n_cd8_pos"][0] == pytest.approx(positive_count, rel=0.1)
    assert results.patients["n_cd8_neg"][0] == pytest.approx(
        len(rows) - 1 - positive_count, rel=0.1
    )


def test_train_vessels_fine_tunes_from_points_in_fields(
    ihc_slide, ihc_phantom, tmp_path, client, short_calibration
):
    fields = [("Field", shapely.box(x, 100, x + 900, 1000)) for x in (100, 1100)]
    points_path = write_regions(
        tmp_path / "a.geojson", *fields, ("Vessel", shapely.MultiPoint(ihc_phantom.centers))
    )
    model = wsi.train(
        "vessels", ihc_slide, tmp_path / "v.model", points=points_path, steps=2, workers=1
    )
    for scores in model.card.scores.values():
        assert scores["fields"] == 1
        assert min(scores["precision"], scores["recall"], scores["count_agreement"]) > 0.85
    assert list(model.card.scores) == ["held_out", "held_out_before"]
    assert not np.array_equal(
        model.arrays["onnx"], models.load_bundled_model("vessels").arrays["onnx"]
    )
    amounts = np.random.default_rng(0).integers(0, 160, (64, 64, 2), np.uint8)
    trained_logits, bundled_logits = (
        evidence.predict_field_logits(amounts, vessel_model)
        for vessel_model in (model, models.load_bundled_model("vessels"))
    )
    assert [np.array_equal(*pair) for pair in zip(trained_logits, bundled_logits, strict=True)] == [
        False,
        False,
        True,
    ]
    phantom = generate_vessel_phantom(504, (600, 600))
    options = {"model": tmp_path / "v.model", "mpp": 0.5, "client": client, "no_report": True}
    results = wsi.measure_mvd(phantom.rgb, tmp_path / "out", **options)
    assert results.summary["n_vessels"][0] == pytest.approx(len(phantom.centers), abs=1)


@pytest.mark.parametrize(
    ("row", "cause"),
    [("50,50", "at least 10"), ("50,", "both x and y"), ("900,5", "off the image")],
)
def test_train_vessels_rejects_invalid_points(tmp_path, row, cause):
    pytest.importorskip("torch", reason='needs the "train" extra')
    canvas.save_slide(tmp_path / "a.tif", generate_vessel_phantom(504, (300, 300)).rgb)
    (tmp_path / "points.csv").write_text(f"image,x,y\na.tif,{row}\n")
    with pytest.raises(wsi.UsageError, match=cause):
        wsi.train("vessels", tmp_path / "points.csv", tmp_path / "v.model")


@pytest.mark.parametrize("stage", ["angiogenesis", "vessels"])
def test_train_validates_point_against_its_scene(tmp_path, stage):
    if stage == "vessels":
        pytest.importorskip("torch", reason='needs the "train" extra')
    rgb = generate_vessel_phantom(504, (400, 400)).rgb
    sizes = {"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5}
    with tifffile.TiffWriter(tmp_path / "a.ome.tif", ome=True) as tiff:
        for name, side in ("large", 400), ("small", 300):
            tiff.write(rgb[:side, :side], metadata={"Name": name, **sizes})
    rows = ["image,scene,x,y,label", "a.ome.tif,large,350,9,yes", "a.ome.tif,small,360,9,yes"]
    (tmp_path / "points.csv").write_text("\n".join(rows))
    with pytest.raises(wsi.UsageError, match="x=360, y=9 lies off the image"):
        wsi.train(stage, tmp_path / "points.csv", tmp_path / "m.model")


def test_point_label_includes_lumen_and_wall_but_not_unmarked_stain():
    dab = np.zeros((80, 160), np.uint8)
    for x in (40, 62, 120):
        cv2.circle(dab, (x, 40), 10, 128, 2)
    points = shapely.points([(40, 40), (62, 40)])
    labels = segment_marked_vessels(
        MarkedField(np.dstack([dab, 0 * dab]), points, np.ones(dab.shape, np.bool_))
    )
    assert np.bincount(labels.ravel())[1:] == pytest.approx([np.pi * 11.3**2] * 2, rel=0.1)
    assert not labels[:, 100:].any()


def test_job_file_reproduces_bundled_color_model(tmp_path, monkeypatch):
    # Skip cross-validation, which only affects the card; test_train_colors_from_regions covers it.
    monkeypatch.setattr(
        classifiers, "predict_out_of_fold", lambda tree, levels, classes, *_: classes
    )
    rebuilt = wsi.run(ROOT / "tasks/model-colors.toml", out=tmp_path / "colors.model")
    assert (
        rebuilt.arrays["classes"] == models.load_bundled_model("colors").arrays["classes"]
    ).mean() > 0.99


def test_load_model_rejects_newer_format(tmp_path):
    model = models.load_bundled_model("angiogenesis")
    (tmp_path / "m").write_bytes(
        models.Model(model.card.model_copy(update={"format_version": 99}), model.arrays).to_bytes()
    )
    with pytest.raises(wsi.UsageError, match="newer"):
        wsi.load_model(tmp_path / "m")
