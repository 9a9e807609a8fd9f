"""Hugging Face encoders, compared with the pipelines that their libraries and cards document."""

import json
import pickle
import shutil
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import transformers
from PIL import Image
from torchvision import transforms

import wsi
from tests.helpers import read_all_files, write_small_slide
from wsi.analyses.embeddings import presets, torch_networks
from wsi.analyses.embeddings.encoders import resolve_encoder
from wsi.io import parquet

RESNET, DINO = "timm/resnet18.a1_in1k", "facebook/dinov2-small"
IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
TINY = {"embed_dim": 48, "depth": 2, "num_heads": 24}
SWIGLU = {"mlp_layer": timm.layers.SwiGLUPacked, "act_layer": torch.nn.SiLU}
IMAGES = np.random.default_rng(0).integers(0, 256, (3, 224, 224, 3), np.uint8)


@pytest.fixture(autouse=True)
def inference_without_gradients():
    with torch.no_grad():
        yield


def encode_images(source, images=IMAGES, allow_pickle=False):
    network = resolve_encoder(source, allow_pickle).load_network("cpu")
    return network.run(network.preprocess(images))


def apply_timm_transform(model, images):
    settings = timm.data.resolve_data_config(model.pretrained_cfg, model=model)
    transform = timm.data.create_transform(**settings)
    return torch.stack([transform(Image.fromarray(image)) for image in images])


def run_timm(images):
    model = timm.create_model(f"hf-hub:{RESNET}", pretrained=True, num_classes=0).eval()
    return model(apply_timm_transform(model, images))


def run_transformers(images):
    pipeline = transformers.pipeline("image-feature-extraction", DINO, device="cpu", pool=True)
    return np.concatenate(pipeline([Image.fromarray(image) for image in images]))


def assert_vectors_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-4 * np.abs(np.asarray(expected)).max())


@pytest.mark.parametrize(("name", "run_library"), [(RESNET, run_timm), (DINO, run_transformers)])
def test_published_model_matches_its_library(name, run_library, working_directory):
    write_small_slide("a.tif", side=448)
    results = wsi.embed("a.tif", "out", encoder=f"hf:{name}", batch_size=3)["a"]
    rgb = wsi.open_slide("a.tif").array(0.5).to_numpy()
    corners = results.table("embeddings")[["tile_y", "tile_x"]].to_numpy(int)
    tiles = [rgb[y : y + 224, x : x + 224] for y, x in corners]
    assert len(tiles) == 4
    assert_vectors_close(results.vectors("embeddings"), run_library(tiles))
    provenance = parquet.read_provenance("out/a/embeddings.parquet")
    assert provenance["encoder"] == f"hf:{name}"
    stored_files = read_all_files("out/a")
    wsi.embed("a.tif", "out", encoder=f"hf:{name}@{provenance['encoder_revision']}")
    assert read_all_files("out/a") == stored_files


def test_token_reaches_neither_results_nor_workers(working_directory, monkeypatch):
    directory = resolve_encoder(f"hf:{RESNET}", False).directory
    # The model is now cached, so the token is not sent anywhere.
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setenv("HF_TOKEN", "hf_SECRET")
    wsi.embed(write_small_slide("a.tif", side=224), "out", encoder=f"hf:{RESNET}")
    encoder = resolve_encoder(f"hf:{RESNET}", False)
    assert encoder.directory == directory
    contents = pickle.dumps(encoder), *read_all_files("out").values()
    assert not any(b"SECRET" in content for content in contents)
    with pytest.raises(wsi.UsageError, match="cannot download hf:owner/uncached"):
        resolve_encoder("hf:owner/uncached", False)


def test_worker_without_the_cache_downloads_the_same_commit(tmp_path):
    encoder = resolve_encoder(f"hf:{RESNET}", False)
    network = replace(encoder, directory=tmp_path).load_network("cpu")
    assert_vectors_close(network.run(network.preprocess(IMAGES)), run_timm(IMAGES))


def save_timm_model(directory, architecture, stored_arguments, card_arguments, **settings):
    """Save a model with random weights, whose config.json omits `card_arguments`. Return it."""
    torch.manual_seed(0)
    model = timm.create_model(architecture, **stored_arguments | card_arguments).eval()
    for parameter in model.parameters():
        parameter.normal_(std=0.2)
    model.pretrained_cfg = {
        "input_size": [3, 224, 224],
        "interpolation": "bicubic",
        "crop_pct": 1.0,
        "num_classes": 0,
        "first_conv": "patch_embed.proj",
        "classifier": "head",
        **IMAGENET,
    } | settings
    config = {
        "architecture": architecture,
        "model_args": stored_arguments,
        "pretrained_cfg": model.pretrained_cfg,
    }
    directory.mkdir(parents=True)
    (directory / "config.json").write_text(json.dumps(config))
    safetensors.torch.save_file(model.state_dict(), directory / "model.safetensors")
    return model


@pytest.fixture
def uni_model(tmp_path):
    card_arguments = {"init_values": 1e-5, "dynamic_img_size": True}
    stored_arguments = TINY | {"num_classes": 0}
    return save_timm_model(
        tmp_path / "UNI", "vit_large_patch16_224", stored_arguments, card_arguments
    )


@pytest.mark.parametrize("side", [224, 256])
def test_uni_returns_the_class_token(side, uni_model, tmp_path):
    images = np.random.default_rng(0).integers(0, 256, (2, side, side, 3), np.uint8)
    expected = uni_model(apply_timm_transform(uni_model, images))
    assert_vectors_close(encode_images(tmp_path / "UNI", images), expected)


def test_uni2_is_built_with_the_arguments_of_its_card(tmp_path, monkeypatch):
    card_arguments = {
        "img_size": 224,
        "patch_size": 14,
        "depth": 24,
        "num_heads": 24,
        "embed_dim": 1536,
        "init_values": 1e-5,
        "mlp_ratio": 2.66667 * 2,
        "num_classes": 0,
        "reg_tokens": 8,
        "no_embed_class": True,
        "dynamic_img_size": True,
    }
    preset = presets.PRESETS["uni2-h"]
    with torch.device("meta"):
        model = timm.create_model("vit_giant_patch14_224", **preset.model_arguments, **SWIGLU)
    assert round(sum(parameter.numel() for parameter in model.parameters()) / 1e6) == 681
    tiny_preset = preset._replace(model_arguments=preset.model_arguments | TINY)
    monkeypatch.setitem(presets.PRESETS, "uni2-h", tiny_preset)
    directory = tmp_path / "UNI2-h"
    model = save_timm_model(directory, "vit_giant_patch14_224", {}, card_arguments | TINY | SWIGLU)
    assert_vectors_close(encode_images(directory), model(apply_timm_transform(model, IMAGES)))


@pytest.mark.parametrize(("name", "register_count"), [("Virchow", 0), ("Virchow2", 4)])
def test_virchow_appends_the_mean_of_the_patch_tokens(name, register_count, tmp_path):
    arguments = {"init_values": 1e-5, "num_classes": 0, "mlp_ratio": 5.3375, "global_pool": ""}
    arguments |= TINY | {"reg_tokens": register_count, "dynamic_img_size": True}
    directory = tmp_path / f"models--paige-ai--{name}/snapshots/0123"
    model = save_timm_model(directory, "vit_huge_patch14_224", arguments, SWIGLU)
    tokens = model(apply_timm_transform(model, IMAGES))
    assert tokens.shape[1] == 257 + register_count
    expected = torch.cat([tokens[:, 0], tokens[:, 1 + register_count :].mean(1)], -1)
    assert_vectors_close(encode_images(directory), expected)


@pytest.mark.parametrize("name", ["H-optimus-0", "H-optimus-1"])
def test_h_optimus_uses_the_normalization_of_its_card(name, tmp_path):
    model = save_timm_model(
        tmp_path / name,
        "vit_giant_patch14_reg4_dinov2",
        TINY | {"img_size": 224, "num_classes": 0},
        {"init_values": 1e-5, "dynamic_img_size": False},
        crop_pct=0.875,
    )
    normalize = transforms.Normalize((0.707223, 0.578729, 0.703617), (0.211883, 0.230117, 0.177517))
    expected = model(torch.stack([normalize(transforms.ToTensor()(image)) for image in IMAGES]))
    assert_vectors_close(encode_images(tmp_path / name), expected)


TINY_CONFIG = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 64,
}


def save_transformers_model(directory, model, processor):
    """Save both to `directory`, and return the processor's output for `IMAGES`."""
    model.eval().save_pretrained(directory)
    processor.save_pretrained(directory)
    return processor(list(map(Image.fromarray, IMAGES)), return_tensors="pt")


@pytest.mark.parametrize(
    "create_model",
    [
        lambda: transformers.ViTModel(transformers.ViTConfig(**TINY_CONFIG)),
        lambda: transformers.ViTModel(transformers.ViTConfig(**TINY_CONFIG), False),
        lambda: transformers.Dinov2Model(transformers.Dinov2Config(**TINY_CONFIG)),
    ],
    ids=["phikon", "phikon without pooler", "phikon-v2"],
)
def test_phikon_returns_the_class_token(create_model, tmp_path):
    processor = transformers.ViTImageProcessor(
        image_mean=IMAGENET["mean"], image_std=IMAGENET["std"]
    )
    inputs = save_transformers_model(tmp_path, model := create_model(), processor)
    assert_vectors_close(encode_images(tmp_path), model(**inputs).last_hidden_state[:, 0])
    assert (
        resolve_encoder(tmp_path, False).load_network("cpu").preprocess(IMAGES).dtype == torch.uint8
    )


def test_image_text_model_returns_its_image_embedding(tmp_path):
    config = transformers.CLIPConfig(text_config=TINY_CONFIG, vision_config=TINY_CONFIG)
    model = transformers.CLIPModel(config)
    inputs = save_transformers_model(tmp_path, model, transformers.CLIPImageProcessor())
    expected = model.visual_projection(model.vision_model(**inputs).pooler_output)
    assert_vectors_close(encode_images(tmp_path), expected)


def test_masked_autoencoder_sees_all_patches(tmp_path):
    model = transformers.ViTMAEModel(transformers.ViTMAEConfig(**TINY_CONFIG))
    save_transformers_model(tmp_path, model, transformers.ViTImageProcessor())
    assert_vectors_close(encode_images(tmp_path), encode_images(tmp_path))


@pytest.mark.parametrize("weight_scale", [1, 1e6], ids=["in range", "overflow"])
def test_half_precision_is_close_to_single_precision(weight_scale, uni_model, tmp_path):
    directory, preset = tmp_path / "UNI", presets.PRESETS["uni"]
    uni_model.patch_embed.proj.weight *= weight_scale
    safetensors.torch.save_file(uni_model.state_dict(), directory / "model.safetensors")
    network = torch_networks.load_network(directory, preset, "cpu", use_half=True)
    vectors, expected = network.run(network.preprocess(IMAGES)), encode_images(directory)
    assert vectors.dtype == np.float32
    assert np.array_equal(vectors, expected) == (weight_scale > 1)
    np.testing.assert_allclose(vectors, expected, atol=0.01)


def test_pickled_weights_need_allow_pickle_and_run_no_code(uni_model, tmp_path):
    directory = tmp_path / "UNI"
    expected = encode_images(directory)
    (directory / "model.safetensors").unlink()
    torch.save(uni_model.state_dict(), directory / "pytorch_model.bin")
    with pytest.raises(wsi.UsageError, match="--allow-pickle"):
        encode_images(directory)
    assert_vectors_close(encode_images(directory, allow_pickle=True), expected)

    class DirectoryCreator:
        def __reduce__(self):
            return Path.mkdir, (tmp_path / "created",)

    torch.save(DirectoryCreator(), directory / "pytorch_model.bin")
    with pytest.raises(wsi.UsageError, match="cannot be used"):
        wsi.embed("a.tif", tmp_path / "out", encoder=directory, allow_pickle=True)
    assert not (tmp_path / "created").exists()


def test_weights_that_do_not_fit_the_architecture_are_refused(uni_model, tmp_path):
    embed = partial(wsi.embed, "a.tif", tmp_path / "out")
    with pytest.raises(wsi.UsageError, match=r"cannot be used.*ls1\.gamma"):
        embed(encoder=shutil.copytree(tmp_path / "UNI", tmp_path / "renamed"))
    model = transformers.Dinov2Model(transformers.Dinov2Config(**TINY_CONFIG))
    model.config.num_hidden_layers += 1
    save_transformers_model(tmp_path, model, transformers.ViTImageProcessor())
    with pytest.raises(wsi.UsageError, match="would be random"):
        embed(encoder=tmp_path)


def test_model_that_needs_remote_code_is_refused(uni_model, tmp_path):
    config = {"model_type": "own", "auto_map": {"AutoModel": "modeling.OwnModel"}}
    (tmp_path / "UNI/config.json").write_text(json.dumps(config))
    with pytest.raises(wsi.UsageError, match="does not run"):
        wsi.embed("a.tif", tmp_path / "out", encoder=tmp_path / "UNI")


def test_weights_that_change_during_a_run_are_refused(uni_model, tmp_path):
    encoder = resolve_encoder(tmp_path / "UNI", False)
    uni_model.cls_token += 1
    safetensors.torch.save_file(uni_model.state_dict(), tmp_path / "UNI/model.safetensors")
    assert resolve_encoder(tmp_path / "UNI", False).digest != encoder.digest
    with pytest.raises(ValueError, match="the run started with"):
        encoder.load_network("cpu")


def test_missing_extra_names_its_install_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(wsi.UsageError, match='"hf" extra: run pip install'):
        wsi.embed("a.tif", tmp_path, encoder=f"hf:{RESNET}")
