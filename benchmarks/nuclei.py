"""Accuracy on the test sets, agreement between files, and the ablation of the contour model.

Arguments select benchmarks: sets, files, contours. WSI_NUCLEI_MODEL selects another model.
"""

import io
import os
import runpy
import sys

import numpy as np
from PIL import Image

import wsi
from benchmarks.common import (
    DATA,
    measure_cpu_seconds,
    print_row,
    reset_scratch_directory,
    run_scorer,
)
from wsi import models
from wsi.engine import process_settings
from wsi.imaging.boxes import Box
from wsi.nuclei import adacm
from wsi.nuclei.detector import Appearance, Detector
from wsi.nuclei.evidence import estimate_stain_range
from wsi.nuclei.parameters import NucleiParameters

NUCLEI = DATA / "nuclei"
TEST = NUCLEI / "monuseg-test"
MODEL = os.environ.get("WSI_NUCLEI_MODEL")
METRICS = ("PQ", "AJI", "SN", "PPV", "OR", "OVX", "OV", "HD", "MAD")
STAGES = {
    "watershed start": {"prior": "never", "iterations": 0, "region_adaptation": 0},
    "geodesic contour, no prior": {"prior": "never"},
    "prior on every nucleus": {"prior": "always"},
    "AdACM": {},
}


def measure_evolution_ms(settings):
    """Return the level-set CPU time in ms per megapixel of the dense mosaic, as text."""
    rgb = np.array(Image.open(DATA / "slides/dense-nuclei-0.5mpp.jpg"))
    parameters = NucleiParameters(**settings)
    model = wsi.load_model(MODEL) if MODEL else models.load_bundled_model("nuclei")
    appearance = Appearance(
        None, estimate_stain_range(rgb) if parameters.evidence == "stain" else None
    )
    evidence = Detector(parameters, model).compute_evidence(
        rgb, np.ones(rgb.shape[:2], bool), appearance
    )
    start = adacm.initialize_contours(evidence, model.arrays["prior"], 0.5, parameters)
    seconds = measure_cpu_seconds(
        lambda: adacm.evolve_contours(evidence.inside, start, model.arrays["prior"], parameters)
    )
    return f"{seconds / evidence.inside.size * 1e9:.1f}"


def bootstrap_overlap_interval(out):
    tools, ious = runpy.run_path(DATA.parent / "tools/score_nuclei.py"), []
    for path in sorted(TEST.glob("truth/*.geojson")):
        ious += tools["overlapped_ious"](
            path, tools["load_result"](out, path.stem, (1000, 1000))[1], (1000, 1000)
        )
    return np.percentile(
        np.random.default_rng(0).choice(ious, (2000, len(ious))).mean(1), [2.5, 97.5]
    ).round(2)


def segment_dataset(directory, **settings):
    out = reset_scratch_directory("nuclei")
    wsi.segment_nuclei(directory / "manifest.csv", out, model=MODEL, no_report=True, **settings)
    return out


def benchmark_sets():
    for name in ("monuseg-test", "consep-test", "puma-validation", "brca-test", "ki67"):
        out = segment_dataset(NUCLEI / name)
        if name in ("monuseg-test", "consep-test", "puma-validation"):
            print_row(name, run_scorer("score_nuclei", NUCLEI / name / "truth", out))
        if name == "monuseg-test":
            print("95% interval of OVX:", bootstrap_overlap_interval(out))
        elif name != "puma-validation":
            print_row(name, run_scorer("score_points", NUCLEI / name / "manifest.csv", out))


def benchmark_contours():
    print_row("evidence", "contours", *METRICS, "ms per Mpx")
    for evidence in ("net", "stain"):
        for stage, overrides in STAGES.items():
            settings = overrides | {"evidence": evidence}
            scores = run_scorer(
                "score_nuclei", TEST / "truth", segment_dataset(TEST, **settings), "--json"
            )
            print_row(evidence, stage, *map(scores.get, METRICS), measure_evolution_ms(settings))


def recompress_jpeg(rgb, quality):
    content = io.BytesIO()
    Image.fromarray(rgb).save(content, "JPEG", quality=quality, subsampling="4:2:0")
    return np.asarray(Image.open(content))


def benchmark_files():
    def compare_counts(name, *images):
        first, second = (
            len(wsi.nuclei.segment(rgb, source_mpp=0.5, model=MODEL)) for rgb in images
        )
        print_row(name, first, second, f"{second / first - 1:+.1%}")

    low, high, skin, copy, lossless = (
        wsi.open_slide(DATA / name)
        for name in (
            "slides/pancreas-he-20x.tif",
            "slides/pancreas-he-40x-part.tif",
            "formats/CMU-1-Small-Region.svs",
            "formats/CMU-1-Small-Region-dicom",
            "formats/instanseg-HE_example.tif",
        )
    )
    field = Box(0, 0, 2560, 3584)
    pancreas = low.plane().read(field.translate(9216, 5120))
    compare_counts("pancreas, 20x and 40x", pancreas, high.plane(low.mpp).read(field))
    compare_counts("skin, SVS and DICOM", skin.plane().read(), copy.plane().read())
    for name, slide in (("skin", skin), ("InstanSeg's example", lossless)):
        rgb = slide.plane().read()
        compare_counts(
            f"{name}, as it is and as JPEG 4:2:0 at quality 75", rgb, recompress_jpeg(rgb, 75)
        )


if __name__ == "__main__":
    process_settings.prepare_process()
    benchmarks = {"sets": benchmark_sets, "files": benchmark_files, "contours": benchmark_contours}
    for name in sys.argv[1:] or benchmarks:
        benchmarks[name]()
