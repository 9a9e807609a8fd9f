"""The options and settings of `wsi train grade`."""

from typing import Annotated, Literal

from pydantic import Field

from wsi.analyses.grade.declaration import EncoderOptions
from wsi.grading.parameters import SPLIT_VALUES
from wsi.pipeline.options import OptionalPath, Paths
from wsi.training.grade.feature_job import VariantParameters
from wsi.training.grade.fitting import ClassifierParameters
from wsi.training.labels import ModelCardParameters

Family = Literal["network", "shape", "graph", "texture", "gabor", "gland"]


class Options(EncoderOptions):
    features: OptionalPath = Field(
        None,
        description="Feature cache directory; by default grade-features beside the model.",
    )
    calibration: Paths = Field(
        (),
        description="Labels from other laboratories, used only to set the thresholds.",
    )
    organs: Paths = Field(
        (), description="Tables of images and their organ, to learn to tell prostate from others."
    )


class Settings(ClassifierParameters, VariantParameters, ModelCardParameters):
    families: Annotated[tuple[Family, ...] | None, SPLIT_VALUES] = Field(
        None,
        description="Feature families, in addition to an encoder's: network, shape, graph, "
        "texture, gabor, gland. By default network; for QDA or a custom segmenter, all the others.",
    )
    adapt: bool | None = Field(
        None,
        description="Adapt the bundled or given model, which needs far fewer labels than a new "
        "one. The default is true if all LABELS are output directories.",
    )
    network_steps: int = Field(
        0, ge=0, description="Distil a new network on these images, in this many steps."
    )
