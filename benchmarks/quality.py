"""The quality columns of real slides, with known changes of blur and of stain strength."""

import cv2
import numpy as np

import wsi
from benchmarks.common import DATA, SVS, measure_cpu_seconds, print_row
from wsi.imaging import focus, stains
from wsi.pipeline.quality import TissueSample
from wsi.slides import sampling

BLURS_UM = 0.5, 1.0, 2.0


def estimate_median_blur_um(patches):
    """Return the median blur of `patches` after JPEG compression at quality 75."""
    encoded = (cv2.imencode(".jpg", patch, [cv2.IMWRITE_JPEG_QUALITY, 75])[1] for patch in patches)
    return np.nanmedian(
        [focus.estimate_blur_um(cv2.imdecode(e, cv2.IMREAD_COLOR)) for e in encoded]
    )


def benchmark_slide(path):
    slide = wsi.open_slide(path)
    plane, tissue = slide.plane(focus.MPP), slide.tissue
    boxes = sampling.sample_boxes(tissue.mask, plane, focus.MPP, 64, sampling.PATCH_SIDE_PX)
    patches = sampling.read_boxes(slide, plane, boxes)
    baseline_um = estimate_median_blur_um(patches)
    blurred_um = [
        estimate_median_blur_um(cv2.GaussianBlur(p, (0, 0), blur_um / focus.MPP) for p in patches)
        for blur_um in BLURS_UM
    ]
    restained_um = [
        estimate_median_blur_um(stains.scale_stain_density(p, gain, tissue.glass) for p in patches)
        for gain in (0.5, 1.5)
    ]
    columns = TissueSample(slide, tissue).quality
    print_row(
        path.stem,
        *(columns[name] for name in ("focus_score", "blur_um", "hematoxylin_od")),
        *np.sqrt(np.square(blurred_um) - baseline_um**2),
        *np.subtract(restained_um, baseline_um),
        measure_cpu_seconds(lambda: TissueSample(slide, tissue).quality, 1),
    )


def main():
    print_row(
        *("slide", "focus_score", "blur_um", "hematoxylin_od"),
        *(f"estimate of {blur_um} µm added" for blur_um in BLURS_UM),
        *("change of blur, stain x 0.5", "stain x 1.5", "CPU s"),
    )
    for path in [*sorted(DATA.glob("slides/*.tif")), SVS]:
        benchmark_slide(path)


if __name__ == "__main__":
    main()
