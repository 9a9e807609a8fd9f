"""Small images, exports, reports and training on reviews, against release 0.2.0 in the same run.

Command-line arguments select the cases whose names contain them.
"""

import shutil
from functools import cache, partial

from benchmarks import inputs, speed, study_inputs
from benchmarks.common import (
    NUCLEI_ARGUMENTS,
    SOURCES,
    WSI_COMMAND,
    build_python_command,
    compare_with_release,
    measure_command,
    print_release_header,
    reset_scratch_directory,
    select_cases,
)
from benchmarks.speed import OUT

IMAGE_COUNT, LARGE_IMAGE_COUNT = 50, 500
ENTRY_POINTS = {"CLI": ("-m", "wsi"), "API": ("-c",)}


@cache
def create_study(version):
    """Return the output directory in which `version` has analyzed the images, without reports."""
    out = reset_scratch_directory(f"small-runs-{version}")
    arguments = *NUCLEI_ARGUMENTS, inputs.build_small_images(LARGE_IMAGE_COUNT), "--no-report"
    measure_command(*build_python_command(SOURCES[version]), "-m", "wsi", *arguments, "-o", out)
    return out


def build_export_commands(version):
    shutil.copytree(create_study(version), OUT)
    return speed.build_commands("export", OUT, format="ome-zarr")


def build_report_commands(version):
    shutil.copytree(create_study(version), OUT)
    images = inputs.build_small_images(LARGE_IMAGE_COUNT)
    return speed.build_analysis_commands("nuclei", images, stain="he")


def build_training_commands(version):
    wsi_command = *build_python_command(SOURCES[version]), "-m", "wsi"
    measure_command(*wsi_command, "grade", inputs.build_large_tma(), "-o", OUT, "--no-report")
    measure_command(*wsi_command, "review", OUT, speed.write_random_scores(OUT))
    return speed.build_train_commands("grade", OUT)


# Each case has a function of the version, and a number of repeats. Those that compile are first.
CASES = {
    "nuclei, one 1000 px image": (lambda _: speed.CASES["nuclei, one 1000 px image"](), 3),
    "mvd, one field": (lambda _: speed.CASES["mvd, one field"](), 3),
    f"nuclei, {IMAGE_COUNT} images of 256 px": (
        lambda _: speed.build_analysis_commands(
            "nuclei", inputs.build_small_images(IMAGE_COUNT), stain="he"
        ),
        1,
    ),
    f"mvd, {IMAGE_COUNT} images of 512 px": (
        lambda _: speed.build_analysis_commands(
            "mvd", study_inputs.write_vessel_images(IMAGE_COUNT)
        ),
        1,
    ),
    f"export ome-zarr, {LARGE_IMAGE_COUNT} images": (build_export_commands, 1),
    f"reports, {LARGE_IMAGE_COUNT} images": (build_report_commands, 1),
    "train grade, 200 reviewed cores": (build_training_commands, 1),
}


def prepare_arguments(build_commands, interface, version):
    """Reset the output directory, and return the arguments that follow the entry point."""
    reset_scratch_directory(OUT.name)
    cli_command, api_command = build_commands(version)
    return cli_command[len(WSI_COMMAND) :] if interface == "CLI" else api_command[-1:]


def main():
    print_release_header()
    for name in select_cases(CASES):
        build_commands, repeats = CASES[name]
        for interface, entry_point in ENTRY_POINTS.items():
            get_arguments = partial(prepare_arguments, build_commands, interface)
            compare_with_release(
                f"{name}, {interface}", get_arguments, repeats, entry_point=entry_point
            )


if __name__ == "__main__":
    main()
