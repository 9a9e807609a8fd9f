"""The settings that pathology models document in their model cards, and not in config.json."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Preset(NamedTuple):
    """The differences between a model's documented use and timm's defaults."""

    model_arguments: Mapping[str, Any] = {}
    """The keywords of `timm.create_model`."""
    uses_swiglu: bool = False
    """Whether `mlp_layer` is `SwiGLUPacked` and `act_layer` is `SiLU`, which JSON cannot store."""
    transform_arguments: Mapping[str, Any] = {}
    """The keywords of `timm.data.create_transform` that replace those of config.json."""
    appends_patch_mean: bool = False
    """Whether the vector is the class token followed by the mean of the patch tokens."""


_VIRCHOW = Preset(uses_swiglu=True, appends_patch_mean=True)
_H_OPTIMUS = Preset(
    {"init_values": 1e-5, "dynamic_img_size": False},
    transform_arguments={
        "input_size": (3, 224, 224),
        "crop_pct": 1.0,
        "mean": (0.707223, 0.578729, 0.703617),
        "std": (0.211883, 0.230117, 0.177517),
    },
)
PRESETS = {
    "uni": Preset({"init_values": 1e-5, "dynamic_img_size": True}),
    "uni2-h": Preset(
        {
            "img_size": 224,
            "patch_size": 14,
            "depth": 24,
            "num_heads": 24,
            "init_values": 1e-5,
            "embed_dim": 1536,
            "mlp_ratio": 2.66667 * 2,
            "num_classes": 0,
            "no_embed_class": True,
            "reg_tokens": 8,
            "dynamic_img_size": True,
        },
        uses_swiglu=True,
    ),
    "virchow": _VIRCHOW,
    "virchow2": _VIRCHOW,
    "h-optimus-0": _H_OPTIMUS,
    "h-optimus-1": _H_OPTIMUS,
}
"""The presets by the case-folded name of the repository or directory. Phikon needs none."""
