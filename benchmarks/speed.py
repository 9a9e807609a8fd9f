"""Wall time, CPU time and peak memory of every command, as whole processes.

Command-line arguments select the cases whose names contain them. `benchmarks.viewer` times
`wsi view`, and `benchmarks.small_runs` compares some of these cases with the release.
"""

import shutil
import sys
from functools import cache, partial

import pandas as pd

import wsi
from benchmarks import inputs, study_inputs
from benchmarks.common import (
    CORES,
    DATA,
    KIDNEY,
    NUCLEI_ARGUMENTS,
    PANCREAS,
    ROOT,
    SCRATCH,
    SVS,
    WSI_COMMAND,
    measure_command,
    print_row,
    reset_scratch_directory,
    select_cases,
)

OUT = SCRATCH / "speed"
SMALL_IMAGE = DATA / "nuclei/monuseg-test/images/TCGA-2Z-A9J9-01A-01-TS1.jpg"
SLIDE_SHAPE = (8192, 8192)
KIDNEY_POINTS = ROOT / "tasks/labels/kidney-cd34-20x.geojson"
FUNCTIONS = {
    "nuclei": "segment_nuclei",
    "mvd": "measure_mvd",
    "features": "measure_features",
    "compartments": "segment_compartments",
    "distances": "measure_distances",
}

get_image_directory = partial(inputs.build_small_images, 500)


def build_python_command(code):
    return [sys.executable, "-c", f"import wsi; {code}"]


def build_commands(command, *arguments, out=None, **options):
    """Return the CLI command and the equivalent Python command for one call."""
    settings = [
        f"--set={key}={value}" if command == "train" else f"--{key.replace('_', '-')}={value}"
        for key, value in options.items()
    ]
    positional = [str(value) for value in (*arguments, out) if value]
    call = f"result = wsi.{FUNCTIONS.get(command, command)}(*{positional}, **{options})"
    cli_command = [*WSI_COMMAND, command, *arguments, *(["-o", out] if out else []), *settings]
    return cli_command, build_python_command(f"{call}; assert not getattr(result, 'failed', None)")


build_analysis_commands = partial(build_commands, out=OUT)
build_train_commands = partial(build_commands, "train", out=OUT / "model")
build_convert_commands = partial(build_commands, "convert", out=OUT / "a.ome.zarr")


@cache
def get_cached_results(source, command=NUCLEI_ARGUMENTS):
    measure_command(
        *WSI_COMMAND,
        *command,
        source,
        "-o",
        out := reset_scratch_directory(f"cached-{command[0]}-{source.stem}"),
    )
    return out


def copy_study(directory):
    """Copy `directory` to `OUT`, for a command that modifies a study."""
    return shutil.copytree(directory, OUT)


def build_export_commands(source, export_format):
    return build_commands("export", copy_study(get_cached_results(source())), format=export_format)


def write_core_scores(tma_slide):
    """Return an output directory with a graded TMA, and a corrections table for all its cores."""
    out = copy_study(get_cached_results(tma_slide, ("grade",)))
    return out, write_random_scores(out)


def write_random_scores(out):
    """Return a corrections table with a score for each core of the study `out`."""
    cores = pd.read_csv(out / "grades.csv", usecols=["slide", "core"])
    scores = pd.Series(["benign", "3+3", "4+4"]).sample(len(cores), replace=True, random_state=0)
    cores.assign(score=scores.to_numpy()).to_csv(table := out / "scores.csv", index=False)
    return table


def create_reviewed_study(tma_slide):
    out, table = write_core_scores(tma_slide)
    wsi.review(out, table)
    return out


def write_job_file():
    OUT.mkdir()
    (job := OUT / "job.toml").write_text(f'command = "nuclei"\ninputs = "{SVS}"\nout = "out"')
    return job


def build_embedding_commands(source):
    function = "lambda batch: numpy.zeros((len(batch), 1024), 'f4')"
    call = f"{function}, {str(source)!r}, {str(OUT)!r}, size=224, batch_size=64"
    return None, build_python_command(f"import numpy; wsi.map_tiles({call})")


def build_info_commands(source):
    return [*WSI_COMMAND, "info", source], build_python_command(
        f"wsi.open_slide({str(source)!r}).info()"
    )


def build_no_op_commands(source):
    return None, build_python_command(
        f"wsi.map_tiles(lambda t: t.rgb is None, {str(source)!r}, {str(OUT)!r})"
    )


def build_mean_area_commands(source):
    table = f"wsi.open_results({str(get_cached_results(source))!r}).table('nuclei')"
    return None, build_python_command(f"{table}.area_um2.mean().compute()")


def build_report_commands(source):
    """Return commands that only write the report, after a run with --no-report."""
    measure_command(*WSI_COMMAND, *NUCLEI_ARGUMENTS, source, "-o", OUT, "--no-report")
    return build_analysis_commands("nuclei", source, stain="he")


def build_dataset_commands(source):
    """Return a command that indexes `source`, and reads every tenth tile in random order."""
    dataset = f"dataset = wsi.TileDataset({str(source)!r}, min_tissue=0.5, normalize='macenko')"
    indices = "random.Random(0).sample(range(len(dataset)), len(dataset) // 10)"
    return None, build_python_command(
        f"import random; {dataset}; [dataset[i] and 0 for i in {indices}]"
    )


def build_instance_commands(source, out=OUT):
    """Return a command that merges the dark connected components of tiles."""
    function = "lambda tile: cv2.connectedComponents((tile.rgb[..., 0] < 110).view('u1'))[1]"
    call = f"{function}, {str(source)!r}, {str(out)!r}, name='dark', overlap=32, instances=True"
    return None, build_python_command(f"import cv2; wsi.map_tiles({call})")


@cache
def get_compartment_model():
    labels, model = study_inputs.write_compartment_labels(1), SCRATCH / "compartments.model"
    measure_command(*WSI_COMMAND, "train", "compartments", labels, "-o", model, "--overwrite")
    return str(model)


def build_margin_commands():
    slide = inputs.build_dense_slide()
    copy_study(get_cached_results(slide, ("compartments", "--model", get_compartment_model())))
    regions = {"roi": "result:compartments", "roi_class": "Tumor", "margin_um": 100}
    return build_analysis_commands("nuclei", slide, **regions)


def build_hdf5_commands(export_format):
    out = get_cached_results(PANCREAS, ("embed", "--encoder", study_inputs.write_encoder()))
    return build_commands("export", copy_study(out), format=export_format)


CASES = {
    "--help": lambda: ([*WSI_COMMAND, "--help"], None),
    "info, SVS": lambda: build_info_commands(SVS),
    "info, pancreas": lambda: build_info_commands(PANCREAS),
    "nuclei, one 1000 px image": lambda: build_analysis_commands("nuclei", SMALL_IMAGE, mpp=0.25),
    "nuclei, pancreas (20 mm²)": lambda: build_analysis_commands("nuclei", PANCREAS),
    "nuclei, the same with nuclei-large": lambda: build_analysis_commands(
        "nuclei", PANCREAS, model="nuclei-large"
    ),
    "nuclei, full of tissue (17 mm²)": lambda: build_analysis_commands(
        "nuclei", inputs.build_dense_slide()
    ),
    "nuclei, the same at 40x": lambda: build_analysis_commands(
        "nuclei", inputs.build_dense_slide_40x()
    ),
    "nuclei, the same as a flat TIFF": lambda: build_analysis_commands(
        "nuclei",
        inputs.build_repeated_slide(
            "flat", inputs.load_dense_nuclei_pattern, SLIDE_SHAPE, levels=1
        ),
    ),
    "nuclei, the same as JPEG 2000": lambda: build_analysis_commands(
        "nuclei", inputs.build_jpeg2000_slide()
    ),
    "nuclei, the same as JPEG 2000 at 40x": lambda: build_analysis_commands(
        "nuclei", inputs.build_jpeg2000_slide_40x()
    ),
    "nuclei, nearly empty (625 mm² of glass)": lambda: build_analysis_commands(
        "nuclei",
        inputs.build_repeated_slide(
            "empty", inputs.load_dense_nuclei_pattern, (50000, 50000), filled_fraction=0.03
        ),
    ),
    "nuclei, 500 images of 256 px": lambda: build_analysis_commands(
        "nuclei", get_image_directory(), stain="he"
    ),
    "mvd, one field": lambda: build_analysis_commands(
        "mvd", DATA / "slides/tumour-cd31-field.png", mpp=0.5
    ),
    "mvd, kidney (8.7 mm²)": lambda: build_analysis_commands("mvd", KIDNEY),
    "mvd, full of tissue (100 mm²)": lambda: build_analysis_commands(
        "mvd", inputs.build_vessel_slide()
    ),
    "grade, two cores": lambda: build_analysis_commands("grade", CORES, mpp=0.23),
    "grade, 200-core TMA": lambda: build_analysis_commands("grade", inputs.build_large_tma()),
    "features, SVS": lambda: build_analysis_commands("features", SVS),
    "features, pancreas": lambda: build_analysis_commands("features", PANCREAS),
    "dearray, 12 overviews": lambda: build_analysis_commands("dearray", DATA / "tma/images"),
    "dearray, 200-core TMA": lambda: build_analysis_commands("dearray", inputs.build_large_tma()),
    "map_tiles, no-op, SVS": lambda: build_no_op_commands(SVS),
    "map_tiles, no-op, 100 mm²": lambda: build_no_op_commands(inputs.build_vessel_slide()),
    "map_tiles, batches of 224 px, 100 mm²": lambda: build_embedding_commands(
        inputs.build_vessel_slide()
    ),
    "map_tiles, instances, pancreas": lambda: build_instance_commands(PANCREAS),
    "TileDataset, pancreas": lambda: build_dataset_commands(PANCREAS),
    "embed, pancreas, without an encoder's time": lambda: build_analysis_commands(
        "embed", PANCREAS, encoder=str(study_inputs.write_encoder())
    ),
    "compartments, pancreas": lambda: build_analysis_commands(
        "compartments", PANCREAS, model=get_compartment_model()
    ),
    "nuclei in a compartment and its margin": build_margin_commands,
    "register, one pair": lambda: build_analysis_commands(
        "register", study_inputs.write_section_manifest(1)
    ),
    "distances between nuclei, pancreas": lambda: build_commands(
        "distances", copy_study(get_cached_results(PANCREAS)), to="nuclei"
    ),
    "parameters": lambda: ([*WSI_COMMAND, "parameters", "mvd"], None),
    "precompile, with all kernels cached": lambda: build_commands("precompile"),
    "run, nuclei of the SVS": lambda: build_commands("run", write_job_file()),
    "demo": lambda: build_commands("demo", out=OUT),
    "convert, SVS": lambda: build_convert_commands(SVS),
    "convert, kidney": lambda: build_convert_commands(KIDNEY),
    "train colors, phantoms": lambda: build_train_commands("colors", "phantoms"),
    "train angiogenesis, phantoms": lambda: build_train_commands("angiogenesis", "phantoms"),
    "train compartments, one slide": lambda: build_train_commands(
        "compartments", study_inputs.write_compartment_labels(1)
    ),
    "train grade, 200 patches": lambda: build_train_commands(
        "grade", DATA / "gleason/zurich-patches/labels.csv"
    ),
    "train grade, 200 reviewed cores": lambda: build_train_commands(
        "grade", create_reviewed_study(inputs.build_large_tma())
    ),
    "train nuclei, 50 images, 50 steps": lambda: build_train_commands(
        "nuclei", DATA / "nuclei/tnbc/manifest.csv", steps=50
    ),
    "train vessels, kidney fields, 50 steps": lambda: build_train_commands(
        "vessels", KIDNEY, points=str(KIDNEY_POINTS), steps=50
    ),
    "review, 20 cores": lambda: build_commands(
        "review", *write_core_scores(inputs.build_small_tma())
    ),
    "review, 200 cores": lambda: build_commands(
        "review", *write_core_scores(inputs.build_large_tma())
    ),
    "forget, pancreas": lambda: build_commands(
        "forget", copy_study(get_cached_results(PANCREAS)), PANCREAS.stem
    ),
    "forget, one of 500 images": lambda: build_commands(
        "forget", copy_study(get_cached_results(get_image_directory())), "7"
    ),
    "report, pancreas": lambda: build_report_commands(PANCREAS),
    "report, 500 images": lambda: build_report_commands(get_image_directory()),
    "status, pancreas": lambda: build_commands("status", get_cached_results(PANCREAS)),
    "status, 500 images": lambda: build_commands(
        "status", get_cached_results(get_image_directory())
    ),
    "open_results and a mean, pancreas": lambda: build_mean_area_commands(PANCREAS),
    "open_results and a mean, 500 images": lambda: build_mean_area_commands(get_image_directory()),
    "export trident, pancreas": lambda: build_hdf5_commands("trident"),
    "export stamp, pancreas": lambda: build_hdf5_commands("stamp"),
    **{
        f"export {export_format}, {name}": partial(build_export_commands, source, export_format)
        for export_format in ("geojson", "csv", "ome-zarr", "anndata", "html")
        for name, source in (("pancreas", lambda: PANCREAS), ("500 images", get_image_directory))
    },
    "export spatialdata, pancreas": partial(build_export_commands, lambda: PANCREAS, "spatialdata"),
    "export spatialdata, 50 images": partial(
        build_export_commands, partial(inputs.build_small_images, 50), "spatialdata"
    ),
}


def measure_case(case, interface):
    """Measure `case` through the CLI (`interface` 0) or Python (1), from an empty `OUT`."""
    reset_scratch_directory(OUT.name)
    command = case()[interface]
    return command and measure_command(*command)


def main():
    print_row("case", "CLI wall s", "CPU s", "peak MB", "Python wall s", "CPU s")
    for name in select_cases(CASES):
        cli_usage, api_usage = measure_case(CASES[name], 0), measure_case(CASES[name], 1)
        cli_cells = cli_usage or f"| | {api_usage.peak_mb:.0f}"
        api_cells = f"{api_usage.wall_s:.1f} | {api_usage.cpu_s:.1f}" if api_usage else "|"
        print_row(name, cli_cells, api_cells)


if __name__ == "__main__":
    main()
