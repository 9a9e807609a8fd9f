"""`wsi demo`: the nuclei, MVD and grade analyses on synthetic slides."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from wsi import storage
from wsi.analyses.grade.api import grade
from wsi.analyses.mvd.api import measure_mvd
from wsi.analyses.nuclei.api import segment_nuclei
from wsi.engine.host import count_usable_cores
from wsi.errors import UsageError
from wsi.grading.parameters import PATTERNS
from wsi.jit.processes import enable_parallel_compilation
from wsi.phantoms import canvas
from wsi.phantoms.prostate import assemble_tma, generate_prostate_phantom
from wsi.phantoms.vessels import generate_vessel_phantom
from wsi.results.reader import Results
from wsi.training.api import train
from wsi.types import Array, Location

_CORE_PATTERNS: list[list[str | None]] = [
    ["benign", "3", "4"],
    ["5", "4", None],
    ["3", "benign", "3"],
]
_TMA_MAP_CSV = "P01,P02,P03\nP04,P03,\nP02,P05,P06\n"


def demo(out: Location, *, workers: int | None = None) -> Results:
    """Generate synthetic slides into ``OUT/inputs``, analyse them, and return the `Results`.

    The bundled grade model applies only to real tissue, so the demo trains one on synthetic cores.

    Parameters
    ----------
    out : path
        A local output directory.
    workers : int, optional
        The number of CPU cores to use.

    Returns
    -------
    Results

    Examples
    --------
    >>> wsi.demo("demo").summary["status"].tolist()  # doctest: +SKIP
    ['done', 'done', 'done']
    """
    url = storage.resolve_location(out)
    if not storage.is_local(url):
        raise UsageError(f"{url}: out must be a local directory for the demo")
    with enable_parallel_compilation(workers or count_usable_cores()):
        return _run_analyses(url, workers)


def _run_analyses(url: str, workers: int | None) -> Results:
    directory = f"{url}/inputs"
    # Generating the largest slide takes more memory than any analysis, so it comes first.
    vessel_slide = _ensure_slide(
        f"{directory}/synthetic-cd31-sma.tif",
        lambda: generate_vessel_phantom(0, (3600, 4800), per_mm2=90).rgb,
    )
    he_slide = _ensure_slide(
        f"{directory}/synthetic-he.tif",
        lambda: generate_prostate_phantom("3", (1600, 1600), 0, round_core=True),
    )
    tma_slide = _ensure_slide(f"{directory}/synthetic-tma.tif", _generate_tma)
    if not storage.path_exists(tma_map := f"{directory}/synthetic-tma.csv"):
        storage.write_file(tma_map, _TMA_MAP_CSV)
    options: dict[str, Any] = {"workers": workers}
    runs = [segment_nuclei(he_slide, url, **options), measure_mvd(vessel_slide, url, **options)]
    if not storage.path_exists(model := f"{directory}/synthetic-grade.model"):
        _train_grade_model(model, workers)
    results: Results = grade(
        tma_slide, url, tma_map=tma_map, tma_orientation="identity", model=model, **options
    )
    results.attempted = [record for run in (*runs, results) for record in run.attempted]
    return results


def _ensure_slide(path: str, generate_pixels: Callable[[], Array]) -> str:
    if not storage.path_exists(path):
        with storage.write_atomically(path) as temporary_path:
            canvas.save_slide(temporary_path, generate_pixels())
    return path


def _generate_tma() -> Array:
    cores = [
        [
            generate_prostate_phantom(
                pattern, (900, 900), 3 * row_index + column_index, round_core=True
            )
            if pattern
            else None
            for column_index, pattern in enumerate(row)
        ]
        for row_index, row in enumerate(_CORE_PATTERNS)
    ]
    return assemble_tma(cores, 1050)


def _train_grade_model(model: str, workers: int | None) -> None:
    with tempfile.TemporaryDirectory() as directory:
        rows = ["image,pattern"]
        for seed, pattern in enumerate(PATTERNS * 3, 100):
            canvas.save_slide(
                Path(directory, f"{seed}.tif"),
                generate_prostate_phantom(pattern, (760, 760), seed, round_core=True),
            )
            rows.append(f"{seed}.tif,{pattern}")
        Path(directory, "labels.csv").write_text("\n".join(rows))
        credit = "Synthetic drawings, for the demo only."
        train(
            "grade",
            f"{directory}/labels.csv",
            model,
            features=f"{directory}/features",
            workers=workers,
            variants=1,
            folds=3,
            strengths=0.03,
            credit=credit,
        )
