"""Load a timm or transformers model from a directory, with its own preprocessing and pooling."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from wsi.analyses.embeddings.interface import Device, Network
from wsi.analyses.embeddings.presets import Preset
from wsi.types import Array, Json

_ARGUMENTS_BY_MODEL_TYPE: dict[str, Json] = {
    # The pooler is a dense layer that neither the classifiers of these types nor Phikon use.
    "vit": {"add_pooling_layer": False},
    "deit": {"add_pooling_layer": False},
    # A masked autoencoder otherwise drops random patches.
    "vit_mae": {"mask_ratio": 0.0},
}


class _Pipeline(NamedTuple):
    """A model as its library defines it."""

    module: torch.nn.Module
    transform: Callable[[Array], torch.Tensor]
    """Converts uint8 (image, y, x, 3) pixels to the float input of `embed`."""
    mean: Sequence[float]
    std: Sequence[float]
    embed: Callable[[torch.Tensor], torch.Tensor]


def load_network(directory: Path, preset: Preset, device: Device, *, use_half: bool) -> Network:
    """Load the model in `directory` onto `device`. It runs no code from there."""
    config = json.loads((directory / "config.json").read_bytes())
    is_timm = "architecture" in config
    pipeline = _load_timm(directory, preset) if is_timm else _load_transformers(directory, config)
    pipeline.module.to(device).eval()
    mean, std = (
        torch.tensor(v, device=device).view(-1, 1, 1) for v in (pipeline.mean, pipeline.std)
    )

    def scale_pixels(rgb: torch.Tensor) -> torch.Tensor:
        return rgb.to(device).permute(0, 3, 1, 2).div(255).sub_(mean).div_(std)

    @cache
    def is_scaling_only(shape: tuple[int, ...]) -> bool:
        """Return whether the transform equals `scale_pixels` for images of `shape`."""
        noise = np.random.default_rng(0).integers(0, 256, (1, *shape), np.uint8)
        expected, actual = pipeline.transform(noise), scale_pixels(torch.from_numpy(noise)).cpu()
        return expected.shape == actual.shape and torch.allclose(expected, actual, atol=1e-4)

    def preprocess(rgb: Array) -> torch.Tensor:
        # Scaling on the device saves the libraries' loop over images and 75% of the transfer.
        return torch.from_numpy(rgb) if is_scaling_only(rgb.shape[1:]) else pipeline.transform(rgb)

    @torch.inference_mode()
    def run(images: torch.Tensor) -> Array:
        pixels = scale_pixels(images) if images.dtype == torch.uint8 else images.to(device)
        with torch.autocast(device, torch.float16, enabled=use_half):
            vectors = pipeline.embed(pixels)
        if use_half and not vectors.isfinite().all():
            # The activations of some models exceed the range of float16.
            vectors = pipeline.embed(pixels)
        return vectors.float().cpu().numpy()

    return Network(preprocess, run)


def _load_timm(directory: Path, preset: Preset) -> _Pipeline:
    import timm

    arguments = dict(preset.model_arguments)
    if preset.uses_swiglu:
        arguments |= {"mlp_layer": timm.layers.SwiGLUPacked, "act_layer": torch.nn.SiLU}
    model = timm.create_model(f"local-dir:{directory}", pretrained=True, **arguments)
    # Passing num_classes=0 instead would make timm accept weights with missing layers.
    model.reset_classifier(0)
    settings = timm.data.resolve_data_config(model.pretrained_cfg, model=model)
    settings |= preset.transform_arguments
    transform_image = timm.data.create_transform(**settings)

    def transform(rgb: Array) -> torch.Tensor:
        return torch.stack([transform_image(Image.fromarray(image)) for image in rgb])

    def embed(pixels: torch.Tensor) -> torch.Tensor:
        output = model(pixels)
        if output.ndim != 3:
            return output
        # The prefix tokens are the class token and any register tokens.
        patch_mean = output[:, model.num_prefix_tokens :].mean(1)
        if preset.appends_patch_mean:
            return torch.cat([output[:, 0], patch_mean], 1)
        return output[:, 0] if model.has_class_token else patch_mean

    return _Pipeline(model, transform, settings["mean"], settings["std"], embed)


def _load_transformers(directory: Path, config: Json) -> _Pipeline:
    import transformers

    options: Json = {"local_files_only": True, "trust_remote_code": False}
    if "auto_map" in config and config.get("model_type") not in transformers.CONFIG_MAPPING:
        raise ValueError(
            "it needs the Python code of its repository, which wsi does not run; "
            "load it yourself, and pass a callable as encoder"
        )
    processor = transformers.AutoImageProcessor.from_pretrained(directory, **options)
    options |= _ARGUMENTS_BY_MODEL_TYPE.get(config.get("model_type", ""), {})
    with _hide_progress_bars():
        model, report = transformers.AutoModel.from_pretrained(
            directory, dtype=torch.float32, weights_only=True, output_loading_info=True, **options
        )
    if missing_names := report["missing_keys"]:
        raise ValueError(f"its weights lack {min(missing_names)}, which would be random")

    def transform(rgb: Array) -> torch.Tensor:
        images = [Image.fromarray(image) for image in rgb]
        return processor(images=images, return_tensors="pt")["pixel_values"]

    mean, std = (getattr(processor, name, None) or 1.0 for name in ("image_mean", "image_std"))
    return _Pipeline(
        model,
        transform,
        np.ravel(mean).tolist(),
        np.ravel(std).tolist(),
        partial(_pool_output, model),
    )


@contextmanager
def _hide_progress_bars() -> Iterator[None]:
    """Hide the progress bar of transformers, which every worker would draw over that of the run."""
    from transformers.utils import logging

    previous_hook = logging.set_tqdm_hook(
        lambda create_bar, arguments, options: create_bar(*arguments, **options | {"disable": True})
    )
    try:
        yield
    finally:
        logging.set_tqdm_hook(previous_hook)


def _pool_output(model: Any, pixels: torch.Tensor) -> torch.Tensor:
    """Return the pooled output of the transformers `model`, or else its class token."""
    # An image-text model, such as CLIP, would also need text for its forward pass.
    output = getattr(model, "get_image_features", model)(pixel_values=pixels)
    if (pooled := output.get("pooler_output")) is not None:
        return pooled.flatten(1)
    states = output.last_hidden_state
    return states[:, 0] if states.ndim == 3 else states.mean((2, 3))
