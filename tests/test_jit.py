"""The kernel cache: invalidation, read-only and portable use, and parallel compilation."""

import os
import pkgutil
import shutil
import subprocess
import sys
from contextlib import suppress
from importlib import import_module

import filelock
import pytest

import wsi
from tests.helpers import ROOT, wait_until
from wsi import UsageError, WsiError
from wsi.jit import kernels, precompilation, targets

KERNEL_SCRIPT = """
import sys
import constants
from constants import TABLE
from wsi.jit import compile_kernel

@compile_kernel("f8(f8)")
def compute_value(x):
    return constants.scale_value(x) + TABLE[1]

@compile_kernel("f8(f8)")
def negate_value(x):
    return -x

if "--read-only" in sys.argv:
    # File permissions do not apply to root.
    import os
    os.access = lambda path, mode: mode != os.W_OK
print(compute_value(1.0))
"""
CONSTANTS_MODULE = """
import os, numpy
from wsi.jit import compile_step

FACTOR, OFFSET, UNUSED = map(int, os.environ["CONSTANTS"].split())
TABLE = numpy.array([0, OFFSET])

@compile_step
def scale_value(x):
    return x * FACTOR
"""
KERNEL_MODULE = "wsi.vessels.noise"


def write_project(directory):
    (directory / "tmp").mkdir(parents=True)
    (directory / "script.py").write_text(KERNEL_SCRIPT)
    (directory / "constants.py").write_text(CONSTANTS_MODULE)
    return directory


@pytest.fixture
def project(tmp_path):
    """A directory with a script that calls a kernel."""
    return write_project(tmp_path / "project")


@pytest.fixture(scope="module")
def compiled_cache(tmp_path_factory):
    directory = write_project(tmp_path_factory.mktemp("compiled"))
    assert run_kernel(directory) == (12, True)
    return directory / "cache"


@pytest.fixture
def cached_kernel(project, compiled_cache):
    """A cache in `project` that has the kernel that its script calls."""
    shutil.copytree(compiled_cache, project / "cache")


def start_script(directory, *arguments, factor=2, offset=10, unused=0, **variables):
    variables |= {
        "WSI_CACHE_DIR": str(directory / "cache"),
        "TMPDIR": str(directory / "tmp"),
        "PYTHONPATH": str(ROOT),
        "CONSTANTS": f"{factor} {offset} {unused}",
    }
    return subprocess.Popen(
        [sys.executable, "-B", directory / "script.py", *arguments],
        env=os.environ | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def run_kernel(directory, *arguments, **options):
    """Run the kernel in a new process. Return its result and whether it was compiled."""
    process = start_script(directory, *arguments, **options)
    stdout, stderr = process.communicate()
    assert process.returncode == 0, stderr
    return float(stdout), "Compiling" in stderr


def list_cache_files(directory, pattern="*"):
    return sorted(directory.glob(f"{pattern}/*/*.nbc"))


def test_kernel_is_recompiled_when_a_dependency_changes(project, cached_kernel):
    assert run_kernel(project, unused=1) == (12, False)
    assert run_kernel(project, factor=3) == (13, True)
    assert run_kernel(project, offset=20) == (22, True)
    (project / "constants.py").write_text(CONSTANTS_MODULE.replace("x * FACTOR", "x - FACTOR"))
    assert run_kernel(project) == (9, True)


def test_kernel_is_recompiled_when_a_cache_file_is_corrupt(project, cached_kernel):
    (path,) = list_cache_files(project / "cache")
    content = path.read_bytes()
    for corrupt_content in b"", content[:500] + b"\xff" * 200 + content[700:]:
        path.write_bytes(corrupt_content)
        assert run_kernel(project) == (12, True)
    assert run_kernel(project) == (12, False)


def test_portable_cache_is_used_when_read_only_and_after_relocation(project):
    target = targets.list_compatible_targets()[-1]
    assert run_kernel(project, **targets.get_target_environment(target)) == (12, True)
    moved_project = shutil.move(project, project.with_name("moved"))
    original_paths = sorted((moved_project / "cache").rglob("*"))
    assert run_kernel(moved_project, "--read-only") == (12, False)

    # A kernel that is missing from a read-only cache is cached in the temporary directory.
    assert run_kernel(moved_project, "--read-only", factor=3) == (13, True)
    assert run_kernel(moved_project, "--read-only", factor=3) == (13, False)
    assert sorted((moved_project / "cache").rglob("*")) == original_paths


@pytest.mark.parametrize(
    ("features", "expected_targets"),
    [
        ({"a", "b", "c"}, ["newer", "older"]),
        ({"a", "c"}, ["older"]),
        ({"b"}, []),
    ],
)
def test_target_is_compatible_only_if_the_cpu_has_all_of_its_features(
    monkeypatch, features, expected_targets
):
    monkeypatch.setattr(targets, "PORTABLE_TARGETS", {"newer": {"a", "b"}, "older": {"a"}})
    monkeypatch.setattr(targets, "get_current_features", lambda: features)
    assert targets.list_compatible_targets() == [targets.get_current_target(), *expected_targets]


def test_process_compiles_other_kernels_while_its_kernel_is_locked(project, cached_kernel):
    (path,) = list_cache_files(project / "cache")
    path.unlink()
    with filelock.FileLock(path.with_name("lock")):
        process = start_script(project)
        wait_until(lambda: list_cache_files(project / "cache", "negate_value-*"))
        assert not path.exists()
    assert float(process.communicate()[0]) == 12


def test_cache_miss_compiles_imported_kernels_in_the_background(project):
    script = KERNEL_SCRIPT.replace("print(compute_value(1.0))", "")
    (project / "script.py").write_text(
        f"""{script}
import {KERNEL_MODULE}, psutil, time
from wsi.jit import cache, kernels, processes

with processes.enable_parallel_compilation(2):
    assert not psutil.Process().children()
    print(compute_value(1.0))
    (compiler,) = psutil.Process().children()
    while compiler.status() != psutil.STATUS_ZOMBIE:
        time.sleep(0.05)
assert not psutil.Process().children()
for kernel in kernels.list_kernels():
    if kernel.function.__module__ == "{KERNEL_MODULE}":
        assert cache.read_entry(kernel.entry_name) and not kernel.dispatcher
"""
    )
    assert run_kernel(project) == (12, True)
    assert len(list_cache_files(project / "cache")) > 1


def test_precompile_writes_every_portable_target(monkeypatch, project):
    (project / "script.py").write_text(KERNEL_SCRIPT.replace("print(compute_value(1.0))", ""))
    cache_directory = project / "cache"
    monkeypatch.syspath_prepend(project)
    monkeypatch.setenv("CONSTANTS", "2 10 0")
    monkeypatch.setenv("WSI_CACHE_DIR", str(cache_directory))
    monkeypatch.setattr(precompilation, "find_kernel_modules", lambda: ["script"])
    assert precompilation.precompile(portable=True, workers=1) == str(cache_directory)
    target_names = [path.parent.name for path in list_cache_files(cache_directory)]
    assert sorted(target_names) == sorted([*targets.PORTABLE_TARGETS] * 2)


def test_precompile_reports_failures(monkeypatch, tmp_path):
    monkeypatch.setattr(precompilation, "find_kernel_modules", lambda: ["wsi.missing"])
    with pytest.raises(WsiError, match="exited with status 1"):
        precompilation.precompile(workers=1)
    (tmp_path / "file").touch()
    monkeypatch.setenv("WSI_CACHE_DIR", str(tmp_path / "file/cache"))
    with pytest.raises(UsageError, match="not writable"):
        precompilation.precompile()


def test_discovery_finds_the_kernels_of_all_modules():
    for module in pkgutil.walk_packages(wsi.__path__, "wsi."):
        if not module.name.endswith("__main__"):
            with suppress(ModuleNotFoundError):
                import_module(module.name)
    discovered_names = {import_module(n).__name__ for n in precompilation.find_kernel_modules()}
    module_names = {kernel.function.__module__ for kernel in kernels.list_kernels()}
    assert set() < {name for name in module_names if name.startswith("wsi.")} <= discovered_names
