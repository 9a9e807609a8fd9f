"""The options and columns of `wsi register`."""

from wsi.declarations import Analysis, Column
from wsi.parameters import Parameters
from wsi.pipeline.options import SlideOptions


class RegistrationParameters(Parameters):
    """Registration has no settings."""


SLIDE_MEASURES = {
    "reference_slide": Column("string", "The fixed slide that this one is aligned to."),
    "registration_score": Column(
        "double",
        "Correlation of internal structure with the reference, in standard deviations above "
        "chance.",
    ),
    "tissue_overlap": Column(
        "double",
        "Fraction of the tissue that maps to tissue, for the section in which it is higher.",
    ),
    "rotation_degrees": Column(
        "double",
        "Clockwise rotation that aligns the slide with the reference, after any flip.",
        label="Rotation, degrees",
    ),
    "flipped": Column("bool", "The slide is mirrored left to right to align it."),
    "registration_scale": Column("double", "Pixels of the reference per pixel of the slide."),
}
ANALYSIS = Analysis(
    name="registration",
    command="register",
    summary="Align serial sections to the slide that the manifest's reference column names.",
    job=f"{__package__}.job:RegistrationJob",
    parameters=RegistrationParameters,
    options=SlideOptions,
    slide_measures=SLIDE_MEASURES,
    edits=(),
    acceptance_expires=True,
    headline=("registration_score", "tissue_overlap"),
    order=8,
)
