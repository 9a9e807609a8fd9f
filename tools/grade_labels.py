"""Generation of the label tables for tasks/model-grade.toml, in out/grade-labels."""

import os
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

import wsi

ROOT = Path(__file__).parents[1]
DATA = Path(os.environ.get("WSI_TEST_DATA", ROOT.parent / "shared/data")).resolve()
TRAINING_DATA = Path(os.environ.get("WSI_TRAINING_DATA", ROOT / "out/datasets")).resolve()
OUT = ROOT / "out/grade-labels"
# MoNuSAC lists no organs, but the tissue source site in a TCGA barcode implies one.
SITES_BY_ORGAN = {
    "prostate": "EJ G9 J4 KK V1 X4 YL",
    "breast": "A2 B6 BH D8 E2 E9 EW S3",
    "lung": "55 69 73 78 86 L4 MP",
    "kidney": "5P B9 DW EV F9 G7 MH P4 SX UZ",
}
PATCH_UM = 190


def read_label_table(directory, laboratory=None):
    table = pd.read_csv(DATA / directory / "labels.csv", dtype=str)
    table = table.rename(columns={"pattern": "label", "provider": "laboratory"})
    table["image"] = f"{DATA / directory}/" + table["image"]
    table["laboratory"] = laboratory or table["laboratory"]
    # Two tables may share a slide, and only patient IDs are global across tables.
    return table.assign(patient=table["laboratory"] + "-" + table.pop("group"))


def read_manifest(path):
    """Read the table at `path`, and make its file paths absolute."""
    table = pd.read_csv(path, dtype=str).rename(columns={"points": "labels"})
    for column in {"image", "labels", "mask"} & set(table):
        table[column] = f"{path.parent}/" + table[column]
    return table


def read_organ_manifests():
    """Return the nucleus sets whose organs are known, by name, each with an `organ` column."""
    monusac = read_manifest(TRAINING_DATA / "monusac/manifest.csv")
    organ_by_site = {site: organ for organ, text in SITES_BY_ORGAN.items() for site in text.split()}
    organs = {"tnbc": "breast", "brca-train": "breast", "consep-train": "colon"}
    return {
        "monusac": monusac.assign(organ=monusac["patient"].str[5:7].map(organ_by_site)),
        "puma": read_manifest(TRAINING_DATA / "puma/manifest.csv").assign(organ="skin"),
        "monuseg-train": read_manifest(DATA / "nuclei/monuseg-train/manifest.csv"),
        **{
            name: read_manifest(DATA / f"nuclei/{name}/manifest.csv").assign(organ=organ)
            for name, organ in organs.items()
        },
    }


def build_organ_table(prostate_tables):
    """Return images of prostate and of other organs, with a limited number from each source."""
    tables = read_organ_manifests()
    sides_um = tables["monusac"][["width", "height"]].astype(int).min(axis=1) / 4
    tables["monusac"] = tables["monusac"][sides_um > 130]
    tables["puma"] = tables["puma"][::3]
    colon = read_manifest(TRAINING_DATA / "crc-tissue/labels.csv")
    colon = colon.query("group == 'NCT-CRC-HE-100K' and label in ('TUM', 'NORM')")
    # At their true 0.5 µm per pixel, these patches are smaller than a window.
    tables["colon"] = colon.groupby("label").head(20).assign(organ="colon", mpp="0.58")
    pancreas = Image.fromarray(
        wsi.open_slide(DATA / "slides/pancreas-he-40x-part.tif").plane(1).read()
    )
    tables["pancreas"] = pd.DataFrame(
        save_patch(patch, "pancreas", box, mpp=1, organ="pancreas")
        for box, patch in iterate_patches(pancreas, 1, 6)
        if compute_tissue_fraction(patch) > 0.5
    )
    prostate = [
        table.sample(60, random_state=0).assign(organ="prostate") for table in prostate_tables
    ]
    table = pd.concat([*tables.values(), *prostate])[["image", "mpp", "organ"]]
    # Each organ has the same weight, so these two, with two images each, are grouped.
    return table.replace({"organ": {"bladder": "other", "stomach": "other"}})


def compute_tissue_fraction(patch):
    return (np.asarray(patch).min(2) < 215).mean()


def iterate_patches(image, mpp, count):
    """Yield the box and image of each patch on a `count` by `count` grid."""
    side = round(PATCH_UM / mpp)
    for top in np.linspace(0, image.height - side, count).astype(int).tolist():
        for left in np.linspace(0, image.width - side, count).astype(int).tolist():
            yield (
                (left, top, left + side, top + side),
                image.crop((left, top, left + side, top + side)),
            )


def save_patch(patch, source, box, **row):
    path = OUT / "patches" / f"{Path(source).stem}-{box[0]}-{box[1]}.png"
    patch.save(path, compress_level=1)
    return {"image": path, **row}


def extract_rings_patches(fields):
    """Yield patches labeled by the tumor mask, since a cancer field is mostly benign."""
    for field in fields.itertuples():
        mask = Image.open(DATA / "gleason/rings-fields" / field.mask).convert("L")
        for box, patch in iterate_patches(Image.open(field.image), 1, 5):
            tumor_fraction = (np.asarray(mask.crop(box)) > 0).mean()
            if (tumor_fraction == 0 or tumor_fraction > 0.25) and compute_tissue_fraction(
                patch
            ) > 0.5:
                label = "cancer" if tumor_fraction else "benign"
                metadata = {"mpp": 1, "patient": field.patient, "laboratory": "rings"}
                yield save_patch(patch, field.image, box, label=label, **metadata)


def extract_breast_patches():
    """Yield breast patches with inflammation and stroma, which the prostate sets lack.

    Carcinoma patches are included so that the source does not predict the label.
    """
    for path in sorted((DATA / "nuclei/brca-train/images").iterdir()):
        nuclei = pd.read_csv(DATA / f"nuclei/brca-train/truth/{path.stem}.points.csv")
        for box, patch in iterate_patches(Image.open(path), 0.5, 2):
            inside = nuclei["x"].between(box[0], box[2]) & nuclei["y"].between(box[1], box[3])
            tumor_fraction = (nuclei["class"][inside] == "tumour").mean()
            if (inside.sum() > 10 and tumor_fraction < 0.08) or (
                inside.sum() > 50 and tumor_fraction > 0.8
            ):
                label = "cancer" if tumor_fraction > 0.5 else "benign"
                metadata = {"mpp": 0.5, "patient": path.name[:12], "laboratory": "tcga-breast"}
                yield save_patch(patch, path, box, label=label, **metadata)


def main():
    (OUT / "patches").mkdir(parents=True, exist_ok=True)
    zurich = read_label_table("gleason/zurich-patches", "zurich")
    fields = read_label_table("gleason/rings-fields", "rings")
    panda = pd.concat(
        [read_label_table("gleason/panda-patches"), read_label_table("gleason/panda-more")]
    )
    karolinska = panda[panda["laboratory"] == "karolinska"]
    tables = {
        "zurich-benign": zurich[zurich["label"] == "benign"],
        "zurich-cancer": zurich[zurich["label"] != "benign"],
        "karolinska-benign": karolinska[karolinska["label"] == "benign"],
        # Its masks are coarse: much of its pattern 3 shows benign glands, and is left out.
        "karolinska-cancer": karolinska[karolinska["label"].isin(["4", "5"])],
        "radboud": panda[panda["laboratory"] == "radboud"],
        "rings": pd.DataFrame(extract_rings_patches(fields)),
        "breast": pd.DataFrame(extract_breast_patches()),
        "calibration": pd.concat(
            [read_label_table("gleason/tma-crops", "tma-crops"), fields.drop(columns="mask")]
        ),
    }
    tables["organs"] = build_organ_table([zurich, karolinska, tables["radboud"], tables["rings"]])
    for name, table in tables.items():
        table.to_csv(OUT / f"{name}.csv", index=False)
        print(name, table.get("label", table.get("organ")).value_counts().to_dict())


if __name__ == "__main__":
    main()
