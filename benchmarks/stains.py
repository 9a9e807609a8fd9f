"""Stain identification on real images that the classifier was not trained on.

Command-line arguments replace the default sets with manifests, such as those of PUMA and PanNuke.
"""

import sys
from collections import Counter
from dataclasses import replace

from benchmarks.common import DATA, print_row
from wsi.io import cohort
from wsi.nuclei.staining import StainSample
from wsi.slides.plane import ANALYSIS_MPP

IMAGE_SETS = {
    "H&E, MoNuSeg and CoNSeP training": [
        DATA / f"nuclei/{name}-train/manifest.csv" for name in ("monuseg", "consep")
    ],
    "H&E, MoNuSeg, CoNSeP and BRCA-M2C test": [
        DATA / f"nuclei/{name}-test/manifest.csv" for name in ("monuseg", "consep", "brca")
    ],
    "DAB, Ki-67 and CD31": [
        *sorted(DATA.glob("nuclei/ki67/*/*.jpg")),
        DATA / "slides/acinar-cd31-field.jpg",
    ],
}
OUTCOMES = "he", "dab", "review", "other"


def identify_outcome(entry):
    slide = replace(entry, default_mpp=0.25).open_slide()
    rgb = slide.plane(ANALYSIS_MPP).read()
    staining = StainSample(rgb, slide.tissue.glass).identify_staining(reject_other=False)
    return "review" if staining.review_reason else staining.kind


def main():
    print_row("images", *OUTCOMES)
    for name, inputs in ({path: [path] for path in sys.argv[1:]} or IMAGE_SETS).items():
        counts = Counter(map(identify_outcome, cohort.find_slides(inputs)))
        print_row(name, *(counts[outcome] for outcome in OUTCOMES))


if __name__ == "__main__":
    main()
