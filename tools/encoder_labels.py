"""Generation of the label tables for tasks/model-encoder.toml, in out/encoder-labels."""

import pandas as pd

from tools.grade_labels import DATA, ROOT, TRAINING_DATA, read_manifest, read_organ_manifests

OUT = ROOT / "out/encoder-labels"
PUMA_CLASSES = "stroma|vessel|tumour|epidermis|necrosis"
COLORECTAL_CLASSES = {"TUM": "tumour", "STR": "stroma", "DEB": "necrosis", "NORM": "benign"}
IMMUNOSTAINS = ("kidney-cd34-20x", "kidney-cd20-20x", "gut-synaptophysin-20x")


def read_colorectal_table():
    table = read_manifest(TRAINING_DATA / "crc-tissue/labels.csv")
    # CRC-VAL-HE-7K is left for validation, as RINGS is.
    table = table[table["group"] == "NCT-CRC-HE-100K"].sample(frac=1, random_state=0)
    rank = table.groupby("label").cumcount()
    table = table[(rank < 150) | ((table["label"] == "NORM") & (rank < 500))]
    return table.assign(
        tissue=table["label"].replace(COLORECTAL_CLASSES),
        organ=table["label"].map({"TUM": "colon", "NORM": "colon"}),
    )


def read_prostate_table(*names):
    table = pd.concat(read_manifest(DATA / f"gleason/{name}/labels.csv") for name in names)
    table = table.assign(tissue="prostate " + table["pattern"], organ="prostate")
    return table.reset_index(drop=True)


def main():
    organs = read_organ_manifests()
    panda = read_prostate_table("panda-patches", "panda-more")
    karolinska = panda[panda["provider"] == "karolinska"]
    # Karolinska's pattern 3 is mostly mislabelled, and its benign patches outnumber all others.
    is_surplus = (karolinska["pattern"] == "benign") & (karolinska.index % 4 > 0)
    is_unlabelled = is_surplus | (karolinska["pattern"] == "3")
    slides = [{"image": DATA / f"slides/{name}.tif", "stain": "dab"} for name in IMMUNOSTAINS]
    slides.append({"image": DATA / "slides/pancreas-he-20x.tif", "organ": "pancreas"})
    nuinsseg = read_manifest(TRAINING_DATA / "nuinsseg/manifest.csv")
    other_sets = pd.concat(organs[name] for name in ("monuseg-train", "tnbc", "consep-train"))
    tables = {
        "puma": organs["puma"].assign(tissue=PUMA_CLASSES, tissue_mask=organs["puma"]["mask"]),
        "pannuke": read_manifest(TRAINING_DATA / "pannuke/manifest.csv"),
        "breast": organs["brca-train"],
        "colorectal": read_colorectal_table(),
        "zurich": read_prostate_table("zurich-patches"),
        "karolinska": karolinska[~is_unlabelled],
        "radboud": panda[panda["provider"] == "radboud"],
        "prostate": karolinska[is_unlabelled].drop(columns="tissue"),
        "monusac": organs["monusac"].drop(columns="labels"),
        "organs": other_sets.drop(columns="labels"),
        "unlabelled": pd.concat([nuinsseg.drop(columns="labels"), pd.DataFrame(slides)]),
    }
    OUT.mkdir(parents=True, exist_ok=True)
    for name, table in tables.items():
        table = table.filter(["image", "mpp", "labels", "tissue", "tissue_mask", "organ", "stain"])
        table.to_csv(OUT / f"{name}.csv", index=False)
        print(name, len(table))


if __name__ == "__main__":
    main()
