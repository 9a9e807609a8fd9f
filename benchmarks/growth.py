"""CPU time and peak memory of the commands that are new in 0.3.0, at one size and at ten times it.

The slides repeat a real field, and the objects of `distances` are synthetic. Command-line
arguments select the cases whose names contain them.
"""

from functools import cache

import wsi
from benchmarks import distances, inputs, speed, study_inputs
from benchmarks.common import (
    NUCLEI_ARGUMENTS,
    SCRATCH,
    WSI_COMMAND,
    measure_command,
    print_row,
    reset_scratch_directory,
    select_cases,
)

SLIDE_MM2, IMAGE_COUNT, NUCLEUS_COUNT = 20, 20, 200_000


def build_slide(scale):
    side = round((SLIDE_MM2 * scale) ** 0.5 * 2000)
    return inputs.build_repeated_slide(
        f"square-{side}", inputs.load_dense_nuclei_pattern, (side, side)
    )


def get_output(name, scale):
    return SCRATCH / f"growth/{name}-{scale}"


def build_train_command(scale):
    labels, model = study_inputs.write_compartment_labels(scale), get_output("model", scale)
    return [*WSI_COMMAND, "train", "compartments", labels, "-o", model]


def build_compartments_command(scale):
    measure_case("train compartments", 1)
    options = "-o", get_output("compartments", scale), "--model", get_output("model", 1)
    return [*WSI_COMMAND, "compartments", build_slide(scale), *options]


def build_margin_command(scale):
    measure_case("compartments", scale)
    paths = str(build_slide(scale)), str(get_output("compartments", scale))
    regions = "roi='result:compartments', roi_class='Tumor', margin_um=100"
    return speed.build_python_command(f"wsi.map_tiles(lambda t: 1, *{paths}, name='a', {regions})")


def build_register_command(scale):
    manifest = study_inputs.write_section_manifest(scale)
    return [*WSI_COMMAND, "register", manifest, "-o", get_output("register", scale)]


def build_distances_command(scale):
    out = distances.create_study(NUCLEUS_COUNT * scale)
    wsi.measure_distances(out, "vessels", "vessels", no_report=True)  # This compiles the kernels.
    return [*WSI_COMMAND, "distances", out, "--from", "nuclei", "--to", "nuclei"]


def build_embed_command(scale):
    options = "-o", get_output("embed", scale), "--encoder", study_inputs.write_encoder()
    return [*WSI_COMMAND, "embed", build_slide(scale), *options]


def build_trident_command(scale):
    measure_case("embed", scale)
    return [*WSI_COMMAND, "export", get_output("embed", scale), "--format", "trident"]


def build_html_command(scale):
    images, out = inputs.build_small_images(IMAGE_COUNT * scale), get_output("html", scale)
    measure_command(*WSI_COMMAND, *NUCLEI_ARGUMENTS, images, "-o", out)
    return [*WSI_COMMAND, "export", out, "--format", "html"]


def build_dataset_command(scale):
    return speed.build_dataset_commands(build_slide(scale))[1]


def build_instances_command(scale):
    return speed.build_instance_commands(build_slide(scale), get_output("instances", scale))[1]


AREA = f"{SLIDE_MM2} mm²"
CASES = {
    "train compartments": ("1 slide", build_train_command),
    "compartments": (AREA, build_compartments_command),
    "regions from a result, with a margin": (AREA, build_margin_command),
    "register": ("1 pair", build_register_command),
    "distances": (f"{NUCLEUS_COUNT:,} nuclei", build_distances_command),
    "embed": (AREA, build_embed_command),
    "export trident": (AREA, build_trident_command),
    "export html": (f"{IMAGE_COUNT} images", build_html_command),
    "TileDataset": (AREA, build_dataset_command),
    "map_tiles, instances": (AREA, build_instances_command),
}


@cache
def measure_case(name, scale):
    """Run the case `name` once. Later cases use its output."""
    return measure_command(*CASES[name][1](scale))


def main():
    reset_scratch_directory("growth").mkdir()
    print_row(
        "case", "size", *("CPU s", "at 10 times", "ratio"), *("peak MB", "at 10 times", "ratio")
    )
    for name in select_cases(CASES):
        small, large = measure_case(name, 1), measure_case(name, 10)
        times = (f"{value:.1f}" for value in (small.cpu_s, large.cpu_s, large.cpu_s / small.cpu_s))
        peaks = f"{small.peak_mb:.0f}", f"{large.peak_mb:.0f}"
        print_row(name, CASES[name][0], *times, *peaks, f"{large.peak_mb / small.peak_mb:.1f}")


if __name__ == "__main__":
    main()
