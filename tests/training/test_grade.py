import logging

import numpy as np
import pandas as pd
import pytest
import shapely
from sklearn.metrics import roc_auc_score

import wsi
from tests.helpers import read_slide_table, write_regions
from wsi import models
from wsi.grading import features, network
from wsi.grading.organ import OrganClassifier
from wsi.models import novelty
from wsi.phantoms import canvas
from wsi.phantoms.prostate import assemble_tma, generate_prostate_phantom
from wsi.training.grade import organs, validation
from wsi.training.grade.labels import parse_grade

FAST_SETTINGS = {"variants": 0, "folds": 3, "strengths": 0.03}

pytestmark = pytest.mark.usefixtures("shared_cluster")


@pytest.fixture(scope="module")
def labeled_directory(tmp_path_factory):
    directory, rows = tmp_path_factory.mktemp("labelled"), ["Image;Gleason;Patient"]
    for seed, label in enumerate(["benign", "3", "4"] * 4 + ["3+4"]):
        # Without tissue edges in the training set, cores are out of distribution.
        is_core = seed in (9, 10, 11)
        shape = (520, 520) if is_core else (344, 520)
        rgb = generate_prostate_phantom(label.partition("+")[0], shape, seed, round_core=is_core)
        if "+" in label:
            rgb[:, 350:] = generate_prostate_phantom("4", (344, 170), seed)
        canvas.save_slide(directory / f"{seed}.tif", rgb)
        rows.append(f"{seed}.tif;{label};00{seed // 2}")
    (directory / "labels.csv").write_text("\n".join(rows))
    canvas.save_slide(directory / "new.tif", generate_prostate_phantom("4", (400, 400), 99))
    return directory


@pytest.fixture(scope="module")
def model(labeled_directory, client):
    options = FAST_SETTINGS | {"variants": 1, "client": client}
    wsi.train("grade", labeled_directory / "labels.csv", labeled_directory / "net.model", **options)
    return labeled_directory / "net.model"


def test_trained_model_is_validated_by_patient_and_grades_slides(
    labeled_directory, model, tmp_path, client
):
    card = wsi.load_model(model).card
    assert card.scores["cross_validated"]["accuracy"] >= 0.9
    assert card.scores["cross_validated"]["patients"] == 7
    predictions = pd.read_csv(f"{model}.predictions.csv", dtype=str)
    assert predictions["group"].tolist()[:3] == ["000", "000", "001"]
    slides = [labeled_directory / "1.tif", labeled_directory / "new.tif"]
    grades = wsi.grade(slides, tmp_path, model=model, client=client).grades
    assert grades[["gleason_score", "seen_in_training"]].to_numpy().tolist() == [
        ["3+3", True],
        ["4+4", False],
    ]


def test_qda_trains_on_cached_engineered_features(labeled_directory, tmp_path, client, caplog):
    options = FAST_SETTINGS | {"client": client}
    labels = labeled_directory / "labels.csv"
    card = wsi.train("grade", labels, tmp_path / "a.model", families="graph,gland", **options).card
    assert set(card.scores["accuracy_by_family"]) == {"graph", "gland"}
    with caplog.at_level(logging.INFO, "wsi"):
        qda = wsi.train(
            "grade", labels, tmp_path / "qda.model", classifier="qda", n_features="4,5", **options
        )
    assert "13 of 13 slides were done already" in caplog.text
    assert network.extract_network(qda) is None
    results = wsi.grade(
        labeled_directory / "new.tif", tmp_path / "out", model=tmp_path / "qda.model"
    )
    # With so few specimens, the score may be only a suggestion.
    assert results.grades["gleason_score"].fillna(results.grades["suggested_score"])[0] == "4+4"
    computed = set(read_slide_table(tmp_path / "out", "new", "features")) & set(features.NAMES)
    assert set(qda.card.scores["chosen_features"]) <= computed
    assert len(computed) < len(features.NAMES) * 0.6


def test_uninformative_labels_disable_all_decisions(labeled_directory, model, tmp_path):
    rows = [
        f"{labeled_directory}/{seed}.tif,{('benign', 3, 4)[seed // 3 % 3]}" for seed in range(12)
    ]
    (tmp_path / "labels.csv").write_text("\n".join(["image,pattern", *rows]))
    options = FAST_SETTINGS | {"variants": 1, "features": labeled_directory / "grade-features"}
    card = wsi.train("grade", tmp_path / "labels.csv", tmp_path / "m.model", **options).card
    assert card.limits.startswith("It calls nothing benign and calls nothing cancer")
    slides = [labeled_directory / f"{seed}.tif" for seed in range(3)]
    grades = wsi.grade(slides, tmp_path / "out", model=tmp_path / "m.model", no_report=True).grades
    assert grades["status"].tolist() == ["needs_review"] * 3


def test_organ_classifier_is_trained_and_inherited(labeled_directory, model, tmp_path, client):
    """Phantoms of pattern 4 stand for another organ."""
    rows = [
        f"{labeled_directory}/{i}.tif,{('Prostate', 'prostate', 'liver')[i % 3]}" for i in range(9)
    ]
    (tmp_path / "organs.csv").write_text("\n".join(["image,organ", *rows]))
    rows = [f"{labeled_directory}/{i}.tif,{('benign', 3)[i % 3]}" for i in range(12) if i % 3 < 2]
    (labels := tmp_path / "labels.csv").write_text("\n".join(["image,label", *rows]))
    options = FAST_SETTINGS | {
        "variants": 1,
        "features": labeled_directory / "grade-features",
        "client": client,
    }
    wsi.train("grade", labels, tmp_path / "a.model", organs=tmp_path / "organs.csv", **options)
    derived = wsi.train(
        "grade", labels, tmp_path / "b.model", model=tmp_path / "a.model", **options
    )
    # The novelty check would otherwise report the unseen pattern first.
    derived.card.settings["max_strangeness"] = 1e9
    (tmp_path / "b.model").write_bytes(derived.to_bytes())
    slides = [labeled_directory / "1.tif", labeled_directory / "new.tif"]
    grades = wsi.grade(
        slides, tmp_path / "out", model=tmp_path / "b.model", client=client, no_report=True
    ).grades
    assert (grades["needs_review"] == "it does not look like prostate").tolist() == [False, True]
    (tmp_path / "organs.csv").write_text(f"image,organ\n{slides[0]},liver")
    with pytest.raises(wsi.UsageError, match="expected prostate and other organs, not liver"):
        wsi.train("grade", labels, tmp_path / "c.model", organs=tmp_path / "organs.csv")


def test_thresholds_are_calibrated_on_held_out_laboratories(labeled_directory, model, tmp_path):
    rows = [
        f"{labeled_directory}/{i}.tif,{('benign', 3, 4)[i % 3]},{'ab'[i // 6]}" for i in range(12)
    ]
    (tmp_path / "labels.csv").write_text("\n".join(["image,label,laboratory", *rows]))
    calibration_rows = [row.replace(",3,", ",cancer,") for row in rows[:6]]
    (tmp_path / "other.csv").write_text("\n".join(["image,label,laboratory", *calibration_rows]))
    options = FAST_SETTINGS | {
        "variants": 1,
        "features": labeled_directory / "grade-features",
        "calibration": tmp_path / "other.csv",
    }
    card = wsi.train("grade", tmp_path / "labels.csv", tmp_path / "m.model", **options).card
    outcomes = card.scores["where_thresholds_were_set"]
    assert (list(outcomes), outcomes["a"]["benign"], outcomes["a"]["cancer"]) == (["a"], 2, 4)
    with pytest.raises(wsi.UsageError, match=r"0\.tif is among the labels too"):
        wsi.train("grade", labeled_directory / "labels.csv", tmp_path / "n.model", **options)


@pytest.mark.parametrize("label", ["benign", "cancer"])
def test_adaptation_accepts_labels_without_pattern(
    labeled_directory, model, tmp_path, client, label
):
    seeds = (0, 3, 6) if label == "benign" else (1, 2, 4)
    rows = [f"{labeled_directory}/{seed}.tif,{label}" for seed in seeds]
    (tmp_path / "labels.csv").write_text("\n".join(["image,label", *rows]))
    # Nuclei parameters do not invalidate the cache, because these features use no nuclei.
    directory = labeled_directory / "grade-features"
    cache_entries = set(directory.iterdir())
    options = FAST_SETTINGS | {
        "variants": 1,
        "features": directory,
        "min_area_um2": 9,
        "client": client,
    }
    adapted = wsi.train(
        "grade", tmp_path / "labels.csv", tmp_path / "m.model", model=model, adapt=True, **options
    )
    assert set(directory.iterdir()) == cache_entries
    base_model = wsi.load_model(model)
    np.testing.assert_array_equal(novelty.get_whitening(adapted), novelty.get_whitening(base_model))
    for name in ("max_strangeness", "thresholds"):
        assert adapted.card.settings[name] == pytest.approx(base_model.card.settings[name], abs=0.1)


def test_only_adaptation_omits_augmented_copies(labeled_directory, model, tmp_path, client):
    slides = [labeled_directory / f"{seed}.tif" for seed in (0, 1, 3, 4)]
    study = tmp_path / "study"
    wsi.grade(slides, study, model=model, no_report=True, client=client)
    (tmp_path / "scores.csv").write_text("slide,score\n0,benign\n1,3+3\n3,benign\n4,3+3")
    wsi.review(study, tmp_path / "scores.csv", reviewer="Ann")
    options = {"model": model, "client": client, "folds": 2, "overwrite": True}
    adapted = wsi.train("grade", study, tmp_path / "a.model", **options).card.settings
    assert (adapted["adapted"], adapted["variants"]) == (True, 0)
    # Other features cannot be adapted, so a new model is trained.
    options["encoder"] = encode_color_percentiles
    new = wsi.train("grade", study, tmp_path / "a.model", families=(), **options).card.settings
    assert ("adapted" in new, new["variants"]) == (False, 3)
    with pytest.raises(wsi.UsageError, match="only logistic regression can be adapted"):
        wsi.train("grade", study, tmp_path / "b/a.model", adapt=True, **options)
    assert not (tmp_path / "b").exists()


@pytest.mark.parametrize("organ", ["Prostate.", "prostrate", "prostate gland"])
def test_variant_spelling_of_prostate_is_rejected(tmp_path, organ):
    (table := tmp_path / "a.csv").write_text(f"image,organ\na.tif,prostate\nb.tif,{organ}")
    with pytest.raises(wsi.UsageError, match=f"line 3: organ is '{organ.lower()}'"):
        organs.read_organ_labels([str(table)], None)


def test_lowered_organ_limit_is_not_inherited(monkeypatch):
    def get_limit(backbone):
        classifier = OrganClassifier.from_network(backbone)
        return classifier.min_score - classifier.tolerance

    bundled = network.extract_network(models.load_bundled_model("grade"))
    limit = get_limit(bundled)
    # The list of scores stands for the labelled prostate specimens.
    monkeypatch.setattr(organs, "_compute_scores", lambda classifier, backbone, scores: scores)
    lowered = organs.update_classifier(bundled, {}, [limit - 2] + [limit + 1] * 9, None)
    assert get_limit(lowered) == pytest.approx(limit - 2, abs=0.02)
    assert get_limit(organs.update_classifier(lowered, {}, [limit + 1] * 10, None)) == limit


def test_auc_of_patterns_3_and_4_equals_scikit_learn():
    rng = np.random.default_rng(0)
    truth, probabilities = rng.integers(1, 3, 50), rng.choice([0.125, 0.25, 0.5], (50, 4))
    probabilities[:, 1] = 0.25
    expected = roc_auc_score(truth == 2, probabilities[:, 2])
    assert validation.compute_auc_3_against_4(truth, probabilities) == pytest.approx(expected)


def test_training_reads_labels_from_edited_grades_table(model, tmp_path, client):
    patterns = [["benign", "3", "4"], ["3", "4", "benign"], ["4", None, "3"]]
    cores = [
        [
            pattern
            and generate_prostate_phantom(
                pattern, (520, 520), 3 * row_index + column_index, round_core=True
            )
            for column_index, pattern in enumerate(row)
        ]
        for row_index, row in enumerate(patterns)
    ]
    canvas.save_slide(tmp_path / "tma.tif", assemble_tma(cores, 640))
    out = tmp_path / "out"
    wsi.grade(tmp_path / "tma.tif", out, model=model, layout="tma", no_report=True, client=client)
    grades = pd.read_csv(out / "grades.csv", dtype=str)
    truth = [
        pattern and {"3": "3+3", "4": "5+5"}.get(pattern, pattern)
        for row in patterns
        for pattern in row
    ]
    assert (grades["primary"] == "4").any()
    grades.assign(gleason_score=truth).to_csv(out / "grades.csv", index=False)
    card = wsi.train(
        "grade", out / "grades.csv", tmp_path / "m.model", client=client, **FAST_SETTINGS
    ).card
    assert card.training_data.startswith("8 specimens (3: 3, 5: 3, benign: 2)")
    with pytest.raises(wsi.UsageError, match="put it in its output directory"):
        wsi.train(
            "grade", (out / "grades.csv").rename(tmp_path / "moved.csv"), tmp_path / "n.model"
        )


def test_training_reads_labels_from_annotated_regions(tmp_path, client):
    for seed in range(3):
        canvas.save_slide(
            tmp_path / f"{seed}.tif",
            np.hstack(
                [
                    generate_prostate_phantom(pattern, (500, 600), seed)
                    for pattern in ("benign", "5")
                ]
            ),
        )
        write_regions(
            tmp_path / f"{seed}.geojson",
            ("Benign", shapely.box(0, 0, 590, 500)),
            ("Gleason 5", shapely.box(610, 0, 1200, 500)),
        )
    card = wsi.train(
        "grade", tmp_path, tmp_path / "m/grade.model", client=client, **FAST_SETTINGS
    ).card
    assert "5: 3, benign: 3" in card.training_data
    assert card.scores["cross_validated"]["accuracy"] == 1


def encode_color_percentiles(batch):
    return (
        np.percentile(batch[:, ::4, ::4], (2, 10, 30, 60, 90), (1, 2))
        .transpose(1, 0, 2)
        .reshape(len(batch), -1)
    )


def test_callable_encoder_adds_feature_family(labeled_directory, model, tmp_path, client):
    options = {"encoder": encode_color_percentiles, "client": client}
    encoder_model, new_slide = tmp_path / "m.model", labeled_directory / "new.tif"
    card = wsi.train(
        "grade", labeled_directory / "labels.csv", encoder_model, **options, **FAST_SETTINGS
    ).card
    assert set(card.scores["accuracy_by_family"]) == {"network", "histology", "encoder"}
    grades = wsi.grade(new_slide, tmp_path / "a", model=encoder_model, **options).grades
    assert grades["gleason_score"][0] == "4+4"
    for model_path, encoder, message in [
        (encoder_model, None, "trained with an encoder"),
        (
            encoder_model,
            lambda batch: encode_color_percentiles(batch[..., ::-1] // 2),
            "not the encoder",
        ),
        (encoder_model, lambda batch: batch, "one vector per image"),
        (encoder_model, tmp_path / "absent.onnx", "does not exist"),
        (encoder_model, new_slide, "cannot be used"),
        (model, encode_color_percentiles, "uses no encoder"),
    ]:
        with pytest.raises(wsi.UsageError, match=message):
            wsi.grade(new_slide, tmp_path / "b", model=model_path, encoder=encoder)


@pytest.mark.filterwarnings("ignore")
def test_onnx_encoder_matches_pytorch_dinov2(labeled_directory, tmp_path, cli_runner):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    # Two of its twelve layers have the same inputs and outputs.
    dino = transformers.AutoModel.from_pretrained("facebook/dinov2-small", num_hidden_layers=2)
    dino.eval()
    file, encoder_model = tmp_path / "dino.onnx", tmp_path / "m.model"
    # A small input keeps the test fast, and checks that the file's input size is used.
    torch.onnx.export(dino, (torch.zeros(1, 3, 112, 112),), file, dynamo=False)
    settings = [f"--set={key}={value}" for key, value in (FAST_SETTINGS | {"families": ""}).items()]
    trained = cli_runner(
        "train",
        "grade",
        labeled_directory / "labels.csv",
        "-o",
        encoder_model,
        "--encoder",
        file,
        "--workers=1",
        *settings,
    )
    assert trained.returncode == 0, trained.stderr
    assert wsi.load_model(encoder_model).card.settings["families"] == ["encoder"]
    results = wsi.grade(
        labeled_directory / "new.tif",
        tmp_path / "out",
        model=encoder_model,
        encoder=file,
        no_report=True,
    )
    assert results.grades["gleason_score"].tolist() == ["4+4"]
    rgb = wsi.open_slide(labeled_directory / "new.tif").plane(0.5).read()[28:372, 28:372].copy()
    resized = torch.nn.functional.interpolate(
        torch.from_numpy(rgb).permute(2, 0, 1)[None] / 255, 112, mode="bilinear", antialias=True
    )
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    expected = dino((resized - mean) / deviation).pooler_output.detach()[0]
    actual = results["new"].table("features").filter(like="encoder_").iloc[0]
    assert np.corrcoef(actual, expected)[0, 1] > 0.95


def test_quantized_student_matches_float_outputs():
    torch = pytest.importorskip("torch")
    from wsi.models import runtime
    from wsi.training.grade.distillation import loop

    tissue, background = np.ones((176, 176), bool), np.array(canvas.GLASS, float)
    crops = [
        loop.Crop(generate_prostate_phantom(pattern, (352, 352), 0), tissue, background)
        for pattern in ("benign", "5")
    ]
    targets = loop.compute_targets(crops)
    student = loop.train_student(crops, targets, 3, 0)
    quantized = models.Model(
        models.load_bundled_model("grade").card, loop.export_student(student, crops)
    )
    images = np.stack([crop.render_input() for crop in crops])
    expected = student(torch.from_numpy(images).float()).detach().numpy()
    actual = np.stack(
        [
            runtime.run_network(quantized, np.pad(image, ((0, 0), (0, 0), (0, 1))))[0]
            for image in images
        ]
    )
    assert np.corrcoef(actual.ravel(), expected.ravel())[0, 1] > 0.9
    difference = [np.subtract(*values.mean((1, 2), np.float32)) for values in (actual, targets)]
    assert np.corrcoef(difference)[0, 1] > 0.3


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("3+4=7", (1, 2)),
        (" G5", (3, 3)),
        ("4.0", (2, 2)),
        ("Normal", (0, 0)),
        ("Cancer", (4, 4)),
        ("7", None),
        ("3-4", None),
    ],
)
def test_parse_grade_returns_pattern_indices(text, expected):
    assert parse_grade(text) == expected
