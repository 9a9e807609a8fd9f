"""Nuclei training: targets, sampling, distillation, checkpoints and devices."""

import numpy as np
import pytest
from PIL import Image

import wsi
from wsi import models
from wsi.imaging import stains
from wsi.phantoms.prostate import generate_prostate_phantom
from wsi.training.nuclei.batches import BatchDataset
from wsi.training.nuclei.examples import Example, compute_targets

torch = pytest.importorskip("torch", reason='needs the "train" extra')

from wsi.models import fitting  # noqa: E402
from wsi.training import optimization  # noqa: E402
from wsi.training.nuclei import loop, losses  # noqa: E402

CPU = torch.device("cpu")


def draw_discs(centers, size=160):
    """Return the H&E image and the instance labels of discs of radius 7 px at `centers`."""
    rows, columns = np.mgrid[:size, :size]
    labels = np.zeros((size, size), np.uint16)
    for label, (x, y) in enumerate(centers, 1):
        labels[np.hypot(columns - x, rows - y) < 7] = label
    densities = 0.8 * (labels > 0)[..., None] * stains.HEMATOXYLIN + 0.25 * stains.EOSIN
    return stains.convert_density_to_rgb(densities), labels


def draw_disc_grid():
    return draw_discs(np.mgrid[16:160:26, 16:160:26].reshape(2, -1).T)


def create_dataset(outline_kind="complete", **options):
    rgb, labels = draw_disc_grid()
    example = Example(rgb, 0.5, "he", labels, outline_kind=outline_kind)
    return BatchDataset([example], 0.5, **{"batch_size": 2, "seed": 0} | options)


@pytest.fixture
def label_directory(tmp_path):
    (directory := tmp_path / "labels").mkdir()
    rgb, labels = draw_disc_grid()
    Image.fromarray(rgb).save(directory / "a.png")
    Image.fromarray(labels).save(directory / "a.labels.png")
    return directory


def test_partial_outlines_leave_distant_pixels_unannotated():
    _, labels = draw_discs([(30, 30)])
    complete, partial = (compute_targets(labels, 0.5, k).planes for k in ("complete", "partial"))
    assert complete[..., 3].all()
    assert partial[30, 30:39, 3].all()
    assert not partial[:, 40:, 2:].any()


def test_merged_outlines_have_no_depth_weight_on_concave_components():
    _, labels = draw_discs([(30, 30), (42, 30), (90, 90)])
    labels[labels == 2] = 1
    foreground, _, weight, annotated = compute_targets(labels, 0.5, "merged").planes.T
    assert (foreground[30, 30], weight[30, 30], annotated[30, 30]) == (255, 0, 255)
    assert weight[90, 90] > 0


def test_source_weights_set_the_sampling_frequency():
    rgb, labels = draw_disc_grid()
    examples = [Example(rgb, 0.5, "he", labels, source_index=index) for index in (0, 0, 1)]
    examples.append(Example(rgb, 0.5, "other"))
    dataset = BatchDataset(examples, 0.5, batch_size=2, seed=0, source_weights=(1, 3))
    assert dataset.probabilities == pytest.approx([0.125, 0.125, 0.75, 0])


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_batches_do_not_depend_on_the_loader_process_count():
    serial, parallel = (
        list(fitting.load_batches(create_dataset(), range(3), count, CPU)) for count in (0, 2)
    )
    torch.testing.assert_close(serial, parallel, rtol=0, atol=0)
    assert not torch.equal(serial[0].darkness, serial[1].darkness)


@pytest.mark.parametrize("teacher_logit", [None, -5.0, 5.0])
def test_only_the_teacher_supervises_unannotated_pixels(teacher_logit):
    (batch,) = fitting.load_batches(create_dataset(), range(1), 0, CPU)
    batch.target.zero_()
    logits = torch.zeros(3, 64, 64, 16, requires_grad=True)
    teacher = [torch.full((2, 64, 64, 16), teacher_logit)] if teacher_logit else []
    losses.compute_loss(batch, [logits], teacher, losses.LossWeights()).backward()
    assert (logits.grad[:2, ..., :8].sign() == -np.sign(teacher_logit or 0)).all()


def record_steps(monkeypatch, should_interrupt):
    """Return a list that receives each step's index, with a checkpoint after every step."""
    steps, load_batches = [], fitting.load_batches

    def load_or_interrupt(dataset, indices, *arguments):
        for index, batch in zip(indices, load_batches(dataset, indices, *arguments), strict=True):
            steps.append(index)
            if should_interrupt(steps):
                raise KeyboardInterrupt
            yield batch

    monkeypatch.setattr(optimization, "CHECKPOINT_INTERVAL_S", 0)
    monkeypatch.setattr(fitting, "load_batches", load_or_interrupt)
    return steps


def test_resumed_training_equals_uninterrupted_training(label_directory, tmp_path, monkeypatch):
    options = {"mpp": 0.5, "steps": 4, "teacher_steps": 3, "batch_size": 1, "holdout": 0}
    options |= {"from_scratch": True, "device": "cpu", "workers": 1}
    monkeypatch.setattr(loop, "_CALIBRATION_CROP_COUNT", 8)
    monkeypatch.setattr("wsi.training.nuclei.unet._TEACHER_WIDTHS", (8, 8, 16, 16))
    expected = wsi.train("nuclei", label_directory, tmp_path / "expected.model", **options)
    steps = record_steps(monkeypatch, lambda steps: len(steps) in (3, 7))
    for _ in "teacher", "network":
        with pytest.raises(KeyboardInterrupt):
            wsi.train("nuclei", label_directory, tmp_path / "resumed.model", **options)
    resumed = wsi.train("nuclei", label_directory, tmp_path / "resumed.model", **options)
    assert steps == [0, 1, 2, 2, 0, 1, 2, 2, 3]
    assert resumed.digest == expected.digest
    assert not list(tmp_path.glob("*.checkpoints"))


def test_checkpoint_of_other_labels_is_not_resumed(label_directory, tmp_path, monkeypatch):
    steps = record_steps(monkeypatch, lambda steps: steps[-1] > 0)
    _, labels = draw_disc_grid()
    for removed_label in (1, 2, 2):
        edited = np.where(labels == removed_label, 0, labels)
        Image.fromarray(edited).save(label_directory / "a.labels.png")
        with pytest.raises(KeyboardInterrupt):
            wsi.train("nuclei", label_directory, tmp_path / "a.model", mpp=0.5, from_scratch=True)
    assert steps == [0, 1, 0, 1, 1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": "1,2"}, "weights has 2 values, but LABELS has 1"),
        ({"outlines": ["merged", "partial"]}, "outlines has 2 values"),
        ({"outlines": "some"}, "'complete', 'merged' or 'partial'"),
        ({"device": "cuda"}, "no CUDA device"),
    ],
)
def test_invalid_settings_are_rejected(label_directory, tmp_path, monkeypatch, options, message):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(wsi.UsageError, match=message):
        wsi.train("nuclei", label_directory, tmp_path / "a.model", mpp=0.5, **options)


def test_cuda_is_selected_if_available_unless_cpu_is_requested(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert [optimization.select_device(name).type for name in ("auto", "cpu")] == ["cuda", "cpu"]


@pytest.mark.parametrize("name", models.NAMED_MODELS)
def test_named_model_is_selected_and_detects_nuclei(name):
    rgb = generate_prostate_phantom("3", (300, 300), 0)
    default, named = (wsi.nuclei.segment(rgb, source_mpp=0.5, model=m) for m in (None, name))
    assert len(named) == pytest.approx(len(default), rel=0.2)
    assert not named["x"].equals(default["x"])


def test_permissive_model_is_free_of_other_licences():
    card = wsi.load_model("nuclei-permissive").card
    assert card.settings["from_scratch"]
    assert "non-commercial" not in card.licence
