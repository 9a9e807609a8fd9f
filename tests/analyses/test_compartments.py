import json
import shutil
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import shapely
import xarray

import wsi
from tests.helpers import read_slide_table, run_cli, save_corrections, write_regions
from wsi.io.edits import CompartmentDrawing, Drawing
from wsi.phantoms import canvas
from wsi.phantoms.prostate import assemble_tma, generate_prostate_phantom
from wsi.phantoms.tumor import generate_tumor_phantom

SHAPE = (900, 1100)
PIXEL_MM2 = 0.25e-6


@cache
def get_phantom(seed, **options):
    """Return a phantom that all tests share, and none may modify."""
    return generate_tumor_phantom(seed, SHAPE, **options)


def write_phantom(path, seed, **options):
    phantom = get_phantom(seed, **options)
    canvas.save_slide(path, phantom.rgb)
    return phantom


def write_annotated_phantom(path, seed, **options):
    """Write a phantom with annotations that end 5 µm from the border of the tumor."""
    compartments = write_phantom(path, seed, **options).compartments
    regions = [(name, area.buffer(-10)) for name, area in compartments.items()]
    return write_regions(path.with_suffix(".geojson"), *regions)


def read_class_area(out, slide, name):
    table = read_slide_table(out, slide, "compartments")
    return shapely.union_all(shapely.from_wkb(table["geometry"][table["class_name"] == name]))


def compute_dice(first, second):
    return 2 * (first & second).area / (first.area + second.area)


def to_points(*bounds):
    return shapely.box(*bounds).exterior.coords[:4]


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """Three annotated CD31 slides, whose vessels are all in the tumor, and an unannotated one."""
    directory = tmp_path_factory.mktemp("compartments")
    for seed in range(3):
        write_annotated_phantom(directory / f"{seed}.tif", seed, vessels_per_mm2=(600, 0))
    write_phantom(directory / "new.tif", 9)
    return directory


@pytest.fixture(scope="module")
def model(directory):
    wsi.train("compartments", directory, directory / "a.model")
    return directory / "a.model"


@pytest.fixture(scope="module")
def segmented_directory(tmp_path_factory, directory, model, client):
    out = tmp_path_factory.mktemp("segmented")
    manifest = pd.DataFrame({"image": [directory / "new.tif", directory / "0.tif"], "patient": "P"})
    wsi.segment_compartments(manifest, out, model=model, client=client)
    return out


@pytest.fixture
def results(segmented_directory, working_directory):
    return wsi.open_results(shutil.copytree(segmented_directory, "out"))


def test_new_slide_gets_polygons_map_measures_page_and_export(results):
    truth = get_phantom(9).compartments
    row = results.summary.set_index("slide").loc["new"]
    assert pd.isna(row["needs_review"])
    for name, expected in truth.items():
        predicted = read_class_area("out", "new", name)
        assert compute_dice(predicted, expected) > 0.85
        assert predicted.covers(expected.buffer(-60))
        assert row[f"{name.lower()}_mm2"] == pytest.approx(expected.area * PIXEL_MM2, rel=0.2)
    assert row["tumor_mm2"] + row["stroma_mm2"] == pytest.approx(row["tissue_mm2"])
    assert row["tumor_stroma_ratio"] == pytest.approx(row["tumor_mm2"] / row["tissue_mm2"])
    tumor = xarray.open_zarr("out/new/compartments.zarr")["p_tumor"]
    assert tumor.sel(x=130, y=225, method="nearest") > 0.9 > 0.1 > tumor[4, -4]
    assert np.isnan(tumor[0, 0])
    patient, summary = results.patients.iloc[0], results.summary
    pooled_ratio = summary["tumor_mm2"].sum() / summary["tissue_mm2"].sum()
    assert patient["tumor_stroma_ratio"] == pytest.approx(pooled_ratio)
    assert "only the counterstain" in Path("out/new/compartments.html").read_text()
    features = json.loads(Path(wsi.export("out", gzip=False)[0]).read_text())["features"]
    assert {f["properties"]["classification"]["name"] for f in features} == {"Tumor", "Stroma"}


def test_card_reports_dice_on_slides_left_out(model):
    card = wsi.load_model(model).card
    assert card.scores["left_out"] == "slides"
    assert min(card.scores["dice"]["Tumor"], card.scores["dice"]["Stroma"]) > 0.95


def test_vessels_do_not_define_the_tumor(model, working_directory):
    write_phantom(Path("unstained.tif"), 5, vessels_per_mm2=(0, 10))
    phantom = write_phantom(Path("reversed.tif"), 5, vessels_per_mm2=(0, 600))
    wsi.segment_compartments(["unstained.tif", "reversed.tif"], "out", model=model, no_report=True)
    unstained, reversed_ = (read_class_area("out", n, "Tumor") for n in ("unstained", "reversed"))
    assert compute_dice(reversed_, phantom.compartments["Tumor"]) > 0.93
    assert compute_dice(reversed_, unstained) > 0.97


@pytest.mark.parametrize("use_dab", [False, True])
def test_classes_that_differ_only_in_dab_are_learned_only_on_request(working_directory, use_dab):
    """Both classes are annotated in the stroma, and only one has its vessels."""
    for seed in range(4):
        stained, unstained = (get_phantom(seed, vessels_per_mm2=(0, count)) for count in (900, 0))
        halves = [shapely.box(0, 0, 1100, 450), shapely.box(0, 450, 1100, 900)]
        rows = np.s_[450:] if seed % 2 else np.s_[:450]
        rgb = unstained.rgb.copy()
        rgb[rows] = stained.rgb[rows]
        canvas.save_slide(f"{seed}.tif", rgb)
        areas = [(half & stained.compartments["Stroma"]).buffer(-30) for half in halves]
        names = ["Plain", "Vascular"] if seed % 2 else ["Vascular", "Plain"]
        write_regions(Path(f"{seed}.geojson"), *zip(names, areas, strict=True))
    dice = wsi.train("compartments", ".", "a.model", use_dab=use_dab).card.scores["dice"]
    mean_dice = np.mean(list(dice.values()))
    assert mean_dice > 0.9 if use_dab else mean_dice < 0.7


def test_result_does_not_depend_on_tiling_or_region(directory, model, results):
    region = shapely.box(400, 300, 1000, 700)
    roi = write_regions(Path("roi.geojson"), ("Area", region))
    wsi.segment_compartments(directory / "new.tif", "small", model=model, tile=256, no_report=True)
    wsi.segment_compartments(directory / "new.tif", "part", model=model, roi=roi)
    whole, small, part = (read_class_area(out, "new", "Tumor") for out in ("out", "small", "part"))
    assert whole.equals_exact(small)
    assert (part ^ (whole & region)).area < 0.005 * part.area


def test_drawing_overrides_the_model_and_may_add_a_class(results):
    before = results.summary.set_index("slide").loc["new"]
    save_corrections(
        "out",
        "new",
        CompartmentDrawing(label="tumor", points=to_points(900, 100, 1000, 300)),
        CompartmentDrawing(label="Necrosis", points=to_points(200, 400, 300, 500)),
        Drawing(label="Hot", points=to_points(100, 100, 200, 200)),
    )
    corrected = wsi.review("out")
    row = corrected.summary.set_index("slide").loc["new"]
    assert row["tissue_mm2"] == before["tissue_mm2"]
    assert row["necrosis_mm2"] == pytest.approx(100 * 100 * PIXEL_MM2)
    assert row["tumor_mm2"] - before["tumor_mm2"] == pytest.approx(100 * 100 * PIXEL_MM2)
    assert corrected.corrections["state"].tolist() == ["applied", "applied", "inapplicable"]
    patient = corrected.patients.iloc[0]
    assert patient["necrosis_fraction"] == pytest.approx(
        row["necrosis_mm2"] / patient["tissue_mm2"]
    )
    necrosis = xarray.open_zarr("out/new/compartments.zarr")["p_necrosis"]
    assert necrosis.sel(x=125, y=225, method="nearest") == 1


def test_drawings_of_a_study_are_training_labels(results):
    for slide in ("new", "0"):
        save_corrections(
            "out",
            slide,
            CompartmentDrawing(label="Nest", points=to_points(150, 350, 400, 550)),
            CompartmentDrawing(label="Other", points=to_points(850, 100, 1020, 800)),
        )
    wsi.train("compartments", "out", "b.model")
    slide = results["new"].slide
    wsi.segment_compartments(slide, "other", model="b.model", no_report=True)
    expected = get_phantom(9).compartments["Tumor"]
    # These drawings show no border, so its position is less accurate.
    assert compute_dice(read_class_area("other", "new", "Nest"), expected) > 0.8


def test_unlike_slides_need_review_and_rank_first(
    directory, model, data_directory, working_directory
):
    write_phantom(Path("he.tif"), 9, stain="he")
    kidney = wsi.open_slide(data_directory / "slides/kidney-cd34-20x.tif")
    tile = kidney.tiles(size=512, overlap=0, min_tissue=0.99)[0].compute(scheduler="sync").values
    canvas.save_slide("kidney.tif", tile)
    inputs = [directory / "new.tif", "he.tif", "kidney.tif"]
    summary = wsi.segment_compartments(inputs, "out", model=model).summary.set_index("slide")
    assert "H&E" in summary["needs_review"]["he"]
    assert "unlike the training slides" in summary["needs_review"]["kidney"]
    assert summary["tumor_stroma_ratio"].dropna().index.tolist() == ["new"]
    assert set(summary["suggested_tumor_stroma_ratio"].dropna().index) == {"he", "kidney"}
    assert summary["annotation_priority"].idxmin() == "new"


def test_model_that_fails_on_slides_left_out_sends_slides_to_review(directory, working_directory):
    for seed in range(4):
        write_phantom(Path(f"{seed}.tif"), seed)
        names = ["A", "B"] if seed % 2 else ["B", "A"]
        areas = shapely.box(150, 350, 400, 550), shapely.box(850, 100, 1020, 400)
        write_regions(Path(f"{seed}.geojson"), *zip(names, areas, strict=True))
    wsi.train("compartments", ".", "a.model")
    summary = wsi.segment_compartments(directory / "new.tif", "out", model="a.model").summary
    assert "uncertain" in summary["needs_review"][0]


def test_tma_has_a_row_for_each_core(model, working_directory):
    rows, columns = np.ogrid[:900, :900]
    core = generate_tumor_phantom(3, (900, 900)).rgb
    core[np.hypot(rows - 450, columns - 450) > 380] = canvas.GLASS
    canvas.save_slide("tma.tif", assemble_tma([[core] * 3, [core, core[::-1], core]], 1100))
    regions = wsi.segment_compartments("tma.tif", "out", model=model, layout="tma").regions
    assert regions["core"].tolist() == ["A1", "A2", "A3", "B1", "B2", "B3"]
    np.testing.assert_allclose(regions["tumor_fraction"], regions["tumor_fraction"].mean(), 0.1)


def test_blank_slide_has_no_compartments(model, working_directory):
    canvas.save_slide("blank.tif", np.full((600, 600, 3), 245, np.uint8))
    row = wsi.segment_compartments("blank.tif", "out", model=model).summary.iloc[0]
    assert (row["status"], row["tumor_mm2"]) == ("done", 0)
    assert read_slide_table("out", "blank", "compartments").empty


def test_slide_over_the_area_limit_is_refused_before_it_is_read(
    directory, model, tmp_path, monkeypatch
):
    monkeypatch.setattr("wsi.limits.COMPARTMENT_CLASS_MM2", 0.1)
    monkeypatch.setattr("wsi.slides.plane.Plane.read", lambda *_: pytest.fail("pixels were read"))
    results = wsi.segment_compartments(directory / "new.tif", tmp_path, model=model)
    assert "the limit for a model of 2 classes" in results.summary.to_csv()


def encode_percentiles(batch):
    return np.percentile(batch[:, ::4, ::4], [10, 50, 90], (1, 2)).transpose(1, 0, 2).reshape(-1, 9)


def test_user_encoder_adds_features_and_is_required_afterwards(directory, working_directory):
    wsi.train("compartments", directory, "a.model", encoder=encode_percentiles)
    assert abs(wsi.load_model("a.model").arrays["classifier/weights"][:, -9:]).min() > 0
    wsi.segment_compartments(
        directory / "new.tif", "out", model="a.model", encoder=encode_percentiles
    )
    expected = get_phantom(9).compartments["Tumor"]
    assert compute_dice(read_class_area("out", "new", "Tumor"), expected) > 0.9
    with pytest.raises(wsi.UsageError, match="compartments model was trained with an encoder"):
        wsi.segment_compartments(directory / "new.tif", "other", model="a.model")


def test_model_is_required(cli_runner, directory, tmp_path):
    process = cli_runner("compartments", directory / "new.tif", "-o", tmp_path / "out")
    assert process.returncode == 2
    assert "wsi train compartments" in process.stderr


TUMOR, STROMA = shapely.box(150, 350, 400, 550), shapely.box(850, 100, 1020, 800)


@pytest.mark.parametrize(
    ("regions", "message"),
    [
        ([("Tumor", TUMOR)], "needs 2 to 12 classes, not 1"),
        ([("Tumor", TUMOR), ("Region*", STROMA)], "not 1"),
        ([("Tumor", TUMOR), ("Tumour", STROMA)], "classes=Tumor=Tumour"),
        ([("Tumor", TUMOR), ("Tissue", STROMA)], "column tissue_fraction"),
        ([("Tumor", TUMOR), ("Stroma", shapely.box(900, 100, 940, 140))], "'Stroma' covers"),
        (
            [("Tumor", shapely.box(0, 0, 500, 40)), ("Stroma", shapely.box(600, 0, 999, 40))],
            "no tissue",
        ),
        ([("Tumor", TUMOR), ("Stroma", shapely.box(5000, 0, 6000, 900))], "off the slide"),
    ],
)
def test_unusable_annotations_are_refused(directory, working_directory, regions, message):
    write_regions(Path("a.geojson"), *regions)
    Path("a.csv").write_text(f"image,roi\n{directory}/0.tif,a.geojson\n{directory}/1.tif,\n")
    with pytest.raises(wsi.WsiError, match=message):
        wsi.train("compartments", "a.csv", "a.model")
    assert not Path("a.model").exists()


def test_inner_polygon_wins_and_classes_merge(directory, working_directory):
    everything = shapely.box(0, 0, 1100, 900)
    tumor = get_phantom(0).compartments["Tumor"]
    upper = tumor & shapely.box(0, 0, 1100, 450)
    regions = ("Tumor: High", upper), ("Tumour", tumor - upper), ("Stroma", everything)
    write_regions(Path("a.geojson"), *regions)
    Path("a.csv").write_text(f"image,roi,labels\n{directory}/0.tif,a.geojson,nuclei.png\n")
    card = wsi.train("compartments", "a.csv", "a.model", classes="Tumor=Tumour,Stroma").card
    assert card.settings["classes"] == ["Tumor", "Stroma"]
    assert card.scores["left_out"] == "parts of the same slide"
    assert min(card.scores["dice"].values()) > 0.9


def test_training_imports_no_pytorch(directory, tmp_path):
    canvas.save_slide(tmp_path / "a.tif", generate_prostate_phantom("3", (600, 600), 0))
    regions = ("A", shapely.box(0, 0, 600, 250)), ("B", shapely.box(0, 300, 600, 600))
    write_regions(tmp_path / "a.geojson", *regions)
    (tmp_path / "torch.py").write_text("raise SystemExit('PyTorch was imported')")
    process = run_cli("train", "compartments", "a.tif", "-o", "a.model", cwd=tmp_path)
    assert process.returncode == 0, process.stderr
