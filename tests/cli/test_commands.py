"""The CLI, job files and generated files."""

import json
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import jsonschema
import pandas as pd
import pytest
from PIL import Image
from typer.testing import CliRunner

import wsi
from tests.helpers import ROOT, run_cli
from tools import generate
from wsi import models, registry
from wsi.cli.commands import build_app
from wsi.cli.job_file import read_job_file
from wsi.errors import format_missing_extra_message
from wsi.phantoms.prostate import generate_prostate_phantom
from wsi.training.stages import import_trainer


def test_demo_grades_synthetic_cores(cli_runner, tmp_path):
    process = cli_runner("demo", "-o", tmp_path)
    assert process.returncode == 0, process.stderr
    assert pd.read_csv(tmp_path / "summary.csv")["status"].tolist() == ["done"] * 3
    scores = pd.read_csv(tmp_path / "grades.csv")["gleason_score"].fillna("").tolist()
    assert scores == ["benign", "3+3", "4+4", "5+5", "4+4", "", "3+3", "benign", "3+3"]


def test_command_names_are_stable():
    names = [command.name for command in build_app(["--version"]).registered_commands]
    assert names == [
        "demo",
        "info",
        "train",
        "run",
        "distances",
        "status",
        "view",
        "review",
        "forget",
        "export",
        "convert",
        "precompile",
        "parameters",
    ]


def test_info_prints_slide_metadata_as_json(cli_runner, he_slide):
    info = json.loads(cli_runner("info", he_slide, "--json").stdout)
    expected = {"width": 1500, "height": 1300, "levels": 2, "mpp": 0.5, "format": "tiff"}
    assert {key: info[key] for key in expected} == expected


def test_invalid_files_log_one_error_each_without_stopping_run(he_slide, tmp_path):
    (tmp_path / "text.svs").write_text("not a slide")
    (tmp_path / "empty.tif").touch()
    (tmp_path / "truncated.tif").write_bytes(he_slide.read_bytes()[:50_000])
    image = Image.fromarray(generate_prostate_phantom("3", (200, 200), 0))
    image.save(tmp_path / "unsized.jpg", dpi=(72, 72))
    image.save(tmp_path / "coarse.png", dpi=(12700, 12700))
    image.convert("L").save(tmp_path / "grey.png", dpi=(50800, 50800))
    causes = {
        "missing.svs": "check the path",
        "text.svs": "not a slide",
        "empty.tif": "empty",
        "truncated.tif": "truncated",
        "unsized.jpg": "--mpp",
        "coarse.png": "too coarse",
        "grey.png": "greyscale",
    }
    process = run_cli(
        "nuclei", *(tmp_path / name for name in causes), he_slide, "-o", tmp_path / "out"
    )
    assert process.returncode == 1
    assert "Traceback" not in process.stderr
    for name, cause in causes.items():
        (line,) = [line for line in process.stderr.splitlines() if name in line]
        assert cause in line.partition(name)[2]
    assert "1 done, 7 failed" in process.stdout


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["info", "missing.svs"], 1, "missing.svs: no such file"),
        (
            ["nuclei", "a.svs", "-o", "out", "--set", "min_aera_um2=3"],
            2,
            "did you mean 'min_area_um2'",
        ),
        (["mvd", "a.svs", "-o", "out", "--shard", "2/2"], 2, "I from 0 to N - 1"),
        (["grade", "*.svs", "-o", "out"], 2, "no slides found"),
        (["status", "."], 2, "holds no wsi results"),
        (["review", __file__, "out"], 2, "is a file; expected an output directory"),
    ],
)
def test_invalid_arguments_print_one_error_line(cli_runner, tmp_path, arguments, status, message):
    process = cli_runner(*arguments)
    assert process.returncode == status
    assert message in process.stderr
    assert len(process.stderr.splitlines()) == 1
    assert not (tmp_path / "out").exists()


def test_dry_run_lists_all_problems_and_writes_nothing(cli_runner, he_slide, tmp_path):
    Image.new("RGB", (50, 50)).save(tmp_path / "a.png")
    (tmp_path / "cohort.csv").write_text(
        f"image,patient,roi,tma_map\n{he_slide},P1,,\na.png,P2,r.geojson,m.csv\nmissing.svs,,,\n"
    )
    process = cli_runner("grade", tmp_path / "cohort.csv", "-o", tmp_path / "out", "--dry-run")
    assert process.returncode == 1
    for expected in (
        "P1",
        "0.5",
        "--mpp",
        "r.geojson: no such",
        "m.csv: no such",
        "missing.svs: no such",
        "2 with problems",
    ):
        assert expected in process.stdout
    assert not (tmp_path / "out").exists()


def test_review_reasons_are_printed_until_reviewed(cli_runner, tma_output_directory):
    grades = wsi.open_results(tma_output_directory).grades.set_index("core")
    review_reasons = grades["needs_review"].dropna()
    grade_arguments = [
        "grade",
        "tma.tif",
        "-o",
        tma_output_directory,
        "--tma-map",
        "map.csv",
        "--tma-orientation",
        "identity",
    ]
    for stdout in (
        cli_runner(*grade_arguments).stdout,
        cli_runner("review", tma_output_directory).stdout,
    ):
        lines = [line for line in stdout.splitlines() if line.startswith("needs review: tma (")]
        for core in grades.index:
            reasons = [line.partition("): ")[2] for line in lines if core in line]
            assert reasons == ([review_reasons[core]] if core in review_reasons else [])
    Path("corrections.csv").write_text("score\nreject\n")
    assert (
        cli_runner("review", tma_output_directory, "corrections.csv").stdout
        == "1 applied; 0 left to review\n"
    )
    assert cli_runner(*grade_arguments).stdout.startswith("tma: rejected\n")


def test_job_file_resolves_relative_paths_and_rejects_unknown_keys(
    he_slide, tmp_path, client, monkeypatch
):
    monkeypatch.setenv("SLIDES", str(he_slide.parent))
    job = (
        'command = "nuclei"\ninputs = "${SLIDES}/he.tif"\nout = '
        '"out"\nno-report = true\n[set]\nevidence = "stain"\n'
    )
    (tmp_path / "job.toml").write_text("\ufeff" + job)
    assert wsi.run(tmp_path / "job.toml", client=client).records[0].recipe["evidence"] == "stain"
    assert (tmp_path / "out/summary.csv").exists()
    for valid_key, misspelled_key in (
        ("evidence", "evidense"),
        ("inputs", "input"),
        ("out =", "output ="),
    ):
        (tmp_path / "job.toml").write_text(job.replace(valid_key, misspelled_key))
        with pytest.raises(wsi.UsageError, match=f"unknown key '{misspelled_key.strip(' =')}'"):
            wsi.run(tmp_path / "job.toml")


@pytest.mark.parametrize(
    ("command", "keys"),
    [("convert", 'slide = "a.tif"'), ("export", 'format = "csv"'), ("status", "")],
)
def test_job_file_binds_keys_of_non_analysis_command(command, keys, tmp_path):
    (tmp_path / "job.toml").write_text(f'command = "{command}"\nout = "out"\n{keys}')
    assert read_job_file(tmp_path / "job.toml").function is getattr(wsi, command)


def test_generated_files_are_current():
    stale = [
        path
        for path, text in generate.render_files().items()
        if (ROOT / path).read_text("utf-8") != text
    ]
    assert not stale, "run make generate"


def load_validator(name):
    schema = json.loads((ROOT / f"schemas/{name}.schema.json").read_text("utf-8"))
    validator_class = jsonschema.validators.validator_for(schema)
    validator_class.check_schema(schema)
    return validator_class(schema)


@pytest.fixture(scope="module")
def job_validator():
    return load_validator("job")


@pytest.mark.parametrize("job", sorted((ROOT / "tasks").glob("*.toml")), ids=lambda path: path.name)
def test_job_files_conform_to_schema(job, job_validator):
    document = tomllib.loads(job.read_text("utf-8"))
    job_validator.validate(document)
    with pytest.raises(jsonschema.ValidationError):
        job_validator.validate(document | {"wrokers": 2})


def test_summary_conforms_to_schema(study_directory):
    summary, analyses = load_validator("summary"), registry.get_builtin_analyses()
    unused_names = {
        name
        for analysis in analyses.values()
        if analysis.name not in ("nuclei", "mvd")
        for name in (*analysis.measures, *analysis.slide_measures)
    } - {"tissue_mm2"}
    for row in json.loads(wsi.open_results(study_directory).summary.to_json(orient="records")):
        summary.validate(row)
        names = {name for name in row if not name.endswith(("_status", "_needs_review"))}
        assert names == set(summary.schema["properties"]) - unused_names


def test_missing_extra_message_lists_third_party_packages(monkeypatch):
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    packages_by_extra = extras["optional-dependencies"].items()
    lines = [f"{name}; extra == '{extra}'" for extra, names in packages_by_extra for name in names]
    monkeypatch.setattr(metadata, "requires", lambda _: ["numpy>=2", *lines])
    assert (
        format_missing_extra_message("it", "s3")
        == 'it needs the "s3" extra: run pip install "s3fs>=2027.1"'
    )
    assert format_missing_extra_message("it", "distil").endswith(
        'pip install "onnx" "scikit-image" "torch>=2.6" "transformers"'
    )
    monkeypatch.setattr(metadata, "requires", lambda _: metadata.distribution("not installed"))
    assert format_missing_extra_message("it", "s3").endswith('pip install ".[s3]"')


@pytest.mark.parametrize(
    ("stage", "trained_key", "baseline_key", "metric"),
    [
        ("grade", "cross_validated", "before", "accuracy"),
        ("nuclei", "held_out", "held_out_before", "pq"),
        ("vessels", "held_out", "held_out_before", "count_agreement"),
    ],
)
def test_train_warns_about_score_regression(
    cli_runner, monkeypatch, stage, trained_key, baseline_key, metric
):
    for score, is_worse in (0.9, False), (0.799, False), (0.7, True):
        scores = {trained_key: {metric: score}, baseline_key: {metric: 0.8}}
        trained = models.Model(
            models.load_bundled_model(stage).card.model_copy(update={"scores": scores}), {}
        )
        monkeypatch.setattr(import_trainer(stage), "fit", lambda *_, trained=trained: trained)
        process = cli_runner("train", stage, "labels", "-o", f"{score}.model")
        assert process.returncode == 0
        assert ("scores worse" in process.stdout) == ("scores worse" in process.stderr) == is_worse
    assert f"{metric} from 0.80 to 0.70" in process.stderr


@pytest.mark.parametrize("value", ["[" * 5000 + "]" * 5000, "{a=" * 5000 + "1" + "}" * 5000])
def test_deeply_nested_job_file_raises_usage_error(value, tmp_path):
    (tmp_path / "job.toml").write_text(f"inputs = {value}")
    with pytest.raises(wsi.UsageError, match="nested"):
        wsi.run(tmp_path / "job.toml")


@pytest.mark.parametrize("command", ["", "mvd", "view", "export", "distances"])
def test_help_shows_no_value_for_a_flag(command):
    arguments = [*command.split(), "--help"]
    text = CliRunner().invoke(build_app(arguments), arguments).output
    assert "Show this message" in text and "<bool>" not in text


def test_help_imports_no_numerical_library():
    command = [sys.executable, "-X", "importtime", "-m", "wsi", "--help"]
    import_log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "typer" in import_log
    assert "numpy" not in import_log
