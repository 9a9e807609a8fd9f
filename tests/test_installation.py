import os
import subprocess
import sys
import tomllib

from tests.helpers import ROOT

PYTHON_VERSION = (ROOT / ".python-version").read_text().strip()


def test_all_files_require_the_same_python_version():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert project["requires-python"] == f"=={PYTHON_VERSION}.*"
    assert f"FROM python:{PYTHON_VERSION}-slim" in (ROOT / "deploy/Dockerfile").read_text()
    assert sys.version.startswith(f"{PYTHON_VERSION}.")


def test_create_environment_rejects_other_python_version(tmp_path):
    (interpreter := tmp_path / "python3").write_text("#!/bin/sh\necho 3.15\n")
    interpreter.chmod(0o755)
    process = subprocess.run(
        [ROOT / "tools/create-environment", interpreter, tmp_path / "environment"],
        env=os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 1
    assert f"uv python install {PYTHON_VERSION}" in process.stderr
    assert not (tmp_path / "environment").exists()
