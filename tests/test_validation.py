"""Tests of counting-frame sampling, mark matching and agreement statistics."""

import numpy as np
import pandas as pd
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st

import wsi
from tests.helpers import write_regions
from wsi.imaging.hilbert import compute_hilbert_order
from wsi.phantoms import canvas
from wsi.phantoms.prostate import assemble_tma, generate_prostate_phantom
from wsi.study.corrections.log import (
    Correction,
    CorrectionBatch,
    CorrectionLog,
    CountingFrame,
    ManualCount,
    ValidationSample,
)
from wsi.validation import agreement, counting, marks, sampling, sampling_area

# A slanted strip that is about as wide as two fields, and touches both ends of its image.
BIOPSY = shapely.Polygon([(0, 0), (3000, 500), (3000, 1000), (0, 250)])


@pytest.fixture(scope="module")
def biopsy_results(tmp_path_factory, client):
    directory = tmp_path_factory.mktemp("biopsy")
    rgb = np.tile(generate_prostate_phantom("5", (500, 500), 0), (2, 6, 1))
    rgb[~shapely.intersects_xy(BIOPSY, *np.mgrid[:1000, :3000][::-1])] = 245
    canvas.save_slide(directory / "biopsy.tif", rgb)
    return wsi.segment_nuclei(
        directory / "biopsy.tif", directory / "out", client=client, no_report=True
    )


@given(st.integers(0, 1000))
def test_frames_that_tile_the_plane_count_every_object_once(seed):
    rng = np.random.default_rng(seed)
    corners = rng.uniform(30, 270, (40, 1, 2)) + rng.uniform(-29, 29, (40, 5, 2))
    shapes = shapely.convex_hull(shapely.multipoints(corners))
    frames = [(x, y, x + 50, y + 50) for x in range(0, 300, 50) for y in range(0, 300, 50)]
    assert (sum(counting.is_counted_in_frame(shapes, frame) for frame in frames) == 1).all()


def test_icc_matches_two_way_anova():
    pairs = np.random.default_rng(0).poisson([[20, 24]], (12, 2)) + np.arange(12)[:, None] * 2
    rows, raters, grand = pairs.mean(1, keepdims=True), pairs.mean(0), pairs.mean()
    between, biased = 2 * np.square(rows - grand).sum() / 11, 12 * np.square(raters - grand).sum()
    error = np.square(pairs - rows - raters + grand).sum() / 11
    expected = (between - error) / (between + error + 2 * (biased - error) / 12)
    assert agreement.compute_icc(pairs.astype(float)) == pytest.approx(expected)


def test_sampled_frames_are_centered_in_region_without_overlap_and_estimate_density(
    ihc_slide, working_directory
):
    region = shapely.box(600, 400, 3000, 2600)
    roi = write_regions(working_directory / "roi.geojson", ("Tumor", region))
    results = wsi.measure_mvd(ihc_slide, "out", roi=roi, no_report=True)
    densities = []
    for seed in range(6):
        sample = sampling.draw_sample(
            results, "vessels", 12, 200, ["ihc"], np.random.default_rng(seed)
        )
        boxes = shapely.box(*np.transpose([frame.box for frame in sample.frames]))
        assert len(boxes) == 12 and shapely.covers(region, shapely.centroid(boxes)).all()
        assert shapely.union_all(boxes).area == pytest.approx(12 * 400**2, rel=1e-3)
        unmarked = {i: ManualCount(sample="", frame=i, points=()) for i in range(12)}
        counts = pd.DataFrame(counting.count_fields(results, sample, unmarked).rows)["n_found"]
        analyzed_areas = shapely.area(boxes & region)
        unanalyzed = [sampling_area.get_unanalyzed_area(frame) for frame in sample.frames]
        assert shapely.area(boxes - unanalyzed) == pytest.approx(analyzed_areas, rel=1e-3)
        densities.append(counts.sum() / analyzed_areas.sum() * 4e6)
    assert np.mean(densities) == pytest.approx(results.summary["mvd_per_mm2"][0], rel=0.15)
    with pytest.raises(wsi.UsageError, match="none of these slides has finished nuclei"):
        sampling.draw_sample(results, "nuclei", 5, 80, ["ihc"], np.random.default_rng(0))


def test_precision_and_recall_count_false_negatives_and_false_positives(study_directory):
    results = wsi.open_results(study_directory)
    sample = sampling.draw_sample(results, "nuclei", 6, 80, ["he"], np.random.default_rng(1))
    outlines, marked, total = results["he"].table("nuclei")["geometry"].to_numpy(), {}, 0
    for index, frame in enumerate(sample.frames):
        detections = shapely.point_on_surface(
            outlines[counting.is_counted_in_frame(outlines, frame.box)]
        )
        gaps = shapely.box(*frame.box) - shapely.union_all(shapely.buffer(outlines, 7))
        gap = shapely.get_coordinates(gaps.representative_point())[0].tolist()
        # One detection is unmarked, two marks match none, and one mark is far outside the frame.
        points = [*shapely.get_coordinates(detections[1:]).tolist(), gap, gap, (-500, 0)]
        marked[index] = ManualCount(sample="", frame=index, points=points)
        total = total + len(detections)
        assert len(detections)
    counts = pd.DataFrame(counting.count_fields(results, sample, marked).rows)
    estimates = agreement.compute_estimates(counts)
    assert estimates["precision"].value == pytest.approx((total - 6) / total)
    assert estimates["recall"].value == pytest.approx((total - 6) / (total + 6))
    assert estimates["recall"].low < estimates["recall"].value < estimates["recall"].high
    assert agreement.compute_agreement_limits(counts) == (-1, -1, -1)
    assert "ICC(2,1) of the counts per field undefined" in agreement.format_methods_paragraph(
        counts[:1], sample
    )


def simulate_counts(rng, slides, fields):
    """Simulate `fields` rows per slide, with density and detection rates that vary by slide."""
    density, recall, false_positive_rate = (
        np.repeat(values, fields)
        for values in (rng.gamma(9, 4, slides), rng.beta(12, 3, slides), rng.gamma(4, 1, slides))
    )
    marked = rng.poisson(density)
    matches = rng.binomial(marked, recall)
    counts = {"n_marked": marked, "n_found": matches + rng.poisson(false_positive_rate)}
    counts |= {"n_marked_and_found": matches, "n_found_and_marked": matches}
    names = np.repeat(np.arange(slides), fields).astype(str)
    return pd.DataFrame({"slide": names, "patient": None, "core": None, "is_blind": True, **counts})


@pytest.mark.parametrize("slides", [5, 12])
def test_cluster_bootstrap_intervals_cover_population_values(slides, monkeypatch):
    monkeypatch.setattr(agreement, "_RESAMPLE_COUNT", 1000)
    rng = np.random.default_rng(0)
    population = simulate_counts(rng, 100_000, 1)[["n_marked", "n_found"]].to_numpy(float)
    expected = {"precision": 28.8 / 32.8, "recall": 0.8, "ICC": agreement.compute_icc(population)}

    def compute_coverage(samples):
        estimates = list(map(agreement.compute_estimates, samples))
        return {
            name: np.mean([each[name].low <= value <= each[name].high for each in estimates])
            for name, value in expected.items()
        }

    samples = [simulate_counts(rng, slides, 8) for _ in range(150)]
    slide_coverage = compute_coverage(samples)
    field_coverage = compute_coverage(counts.assign(slide="one") for counts in samples[:50])
    assert min(slide_coverage.values()) > 0.85
    assert field_coverage["recall"] < 0.75


@pytest.mark.parametrize(
    ("changes", "expected_text"),
    [
        ({}, "the 6 slides, each with all its fields."),
        ({"patient": [*"AAAA", *[None] * 8]}, "the 5 patients, each with all its fields."),
        ({"patient": [*"AB"] * 6}, "the 6 slides. With only 2 patients, they exclude"),
        ({"slide": "a", "core": [*"ABCDEF"] * 2}, "the 6 cores. With only 1 slide, they exclude"),
        ({"slide": [*"ab"] * 6}, "the 12 fields. With only 2 slides, they exclude"),
    ],
)
def test_paragraph_names_resampling_unit(changes, expected_text):
    counts = simulate_counts(np.random.default_rng(0), 6, 2).assign(**changes)
    sample = ValidationSample.model_construct(table="nuclei", side_um=80, frames=[None] * 12)
    assert f"Intervals are from resampling {expected_text}" in agreement.format_methods_paragraph(
        counts, sample
    )
    assert "Intervals need 5 fields" in agreement.format_methods_paragraph(counts[:4], sample)


def test_tma_fields_are_assigned_to_nearest_core(working_directory):
    core = generate_prostate_phantom("4", (520, 520), 0, round_core=True)
    canvas.save_slide("tma.tif", assemble_tma([[core] * 3] * 2, 640))
    results = wsi.segment_nuclei("tma.tif", "out", layout="tma", no_report=True)
    sample = sampling.draw_sample(results, "nuclei", 10, 40, ["tma"], np.random.default_rng(0))
    unmarked = {i: ManualCount(sample="", frame=i, points=()) for i in range(10)}
    rows = counting.count_fields(results, sample, unmarked).rows
    cores = results.records[0].cores
    assert len({row["core"] for row in rows}) > 1
    for row in rows:
        core = cores[row["core"]]
        assert np.hypot(row["left"] - core["x"], row["top"] - core["y"]) < core["diameter_px"]


@pytest.mark.parametrize("field_count", [1, 5, 10])
def test_field_centers_are_distributed_like_the_tissue_of_a_narrow_biopsy(
    biopsy_results, field_count
):
    area = sampling_area.SamplingArea(biopsy_results, biopsy_results["biopsy"], "nuclei")
    rng, edges_px = np.random.default_rng(0), np.linspace(0, 3000, 6)
    centers_px = [
        (frame.box[0] + frame.box[2]) / 2
        for _ in range(200)
        for frame in sampling._sample_slide_frames(area, field_count, 80, rng)
    ]
    strips = shapely.box(edges_px[:-1], 0, edges_px[1:], 1000)
    expected = shapely.area(strips & BIOPSY) / BIOPSY.area
    assert len(centers_px) == 200 * field_count
    # Three standard errors of a simple random sample.
    tolerance = 3 * np.sqrt(0.2 * 0.8 / len(centers_px))
    fractions = np.histogram(centers_px, edges_px)[0] / len(centers_px)
    assert fractions == pytest.approx(expected, abs=tolerance)


def test_consecutive_hilbert_indices_are_adjacent_cells():
    cells = np.argwhere(np.ones((16, 16)))
    path = cells[compute_hilbert_order(cells)]
    assert (np.abs(np.diff(path, axis=0)).sum(1) == 1).all()


def test_marks_of_release_0_2_are_unblinded_if_changed_after_the_last_field():
    frames = [CountingFrame(slide="a", content=None, box=(0, 0, 9, 9))] * 2
    sample = Correction.create(ValidationSample(table="nuclei", side_um=80, frames=frames), "Ann")
    stored_changes = [
        {"kind": "marks", "sample": sample.id, "frame": frame, "points": [(x, 1)]}
        for frame, x in ((0, 1), (0, 2), (1, 1), (0, 2), (1, 2))
    ]
    entries = [sample, *(Correction.create(change, "Ann") for change in stored_changes)]
    log = CorrectionLog({"1": CorrectionBatch(corrections=entries)})
    saved_marks = marks.get_latest_marks(log, sample.id)["Ann"]
    assert [saved_marks[frame].is_blind for frame in (0, 1)] == [True, False]
    assert marks.find_viewed_frames(log, sample.id, "Ann") == {0, 1}
    assert not marks.find_viewed_frames(log, sample.id, "Bob")
