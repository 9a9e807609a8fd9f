import gc
import subprocess
import sys

import pytest

from wsi import startup
from wsi.phantoms import canvas
from wsi.phantoms.prostate import generate_prostate_phantom
from wsi.report import html

RUN_SCRIPT = """
import gc, sys, wsi
assert not wsi.segment_nuclei(sys.argv[1], sys.argv[2]).failed
assert gc.isenabled() and not gc.get_freeze_count()
print(*sys.modules)
"""
LOAD_SCRIPT = """
import importlib
from wsi.jit import cache, kernels, precompilation

for name in precompilation.find_kernel_modules():
    importlib.import_module(name)
print(len([k.load_dispatcher() for k in kernels.list_kernels() if cache.read_entry(k.entry_name)]))
"""


def run_script(script, *arguments):
    return subprocess.check_output([sys.executable, "-c", script, *arguments], text=True).split()


def test_small_run_imports_neither_dask_nor_the_compiler(tmp_path):
    slide = tmp_path / "he.tif"
    canvas.save_slide(slide, generate_prostate_phantom("3", (400, 400), 0, round_core=True))
    slow_modules = {"dask", "zarr", "scipy.linalg", "scipy.spatial", "numba.np.arraymath"}
    # The first run may have to compile kernels.
    assert any(
        slow_modules.isdisjoint(run_script(RUN_SCRIPT, slide, tmp_path / name)) for name in "ab"
    )
    # LLVM aborts if a cached kernel needs a symbol that only the compiler's modules register.
    assert int(*run_script(LOAD_SCRIPT)) > 10


def test_process_that_imports_triton_exits_without_leak_reports():
    pytest.importorskip("triton")
    script = "from wsi import startup; startup.tune_own_process(); import triton"
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (0, "")


def test_pause_restores_the_state_of_the_collector():
    with startup.pause_garbage_collection():
        assert not gc.isenabled()
        with startup.pause_garbage_collection():
            pass
        assert not gc.isenabled()
    assert gc.isenabled()


def test_templates_render_with_a_corrupt_or_unwritable_cache(tmp_path, monkeypatch):
    def render_with_cache(directory):
        monkeypatch.setenv("WSI_CACHE_DIR", str(directory))
        return html._get_environment.__wrapped__().get_template("base.html").render()

    expected = render_with_cache(tmp_path)
    paths = list(tmp_path.glob("*/*.cache"))
    for path in paths:
        path.write_bytes(path.read_bytes()[:20])
    assert render_with_cache(tmp_path) == render_with_cache(paths[0] / "cache") == expected
