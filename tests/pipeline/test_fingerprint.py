"""The key of a callable changes with the user's code and values, and with nothing else."""

import ast
import linecache
import os
import subprocess
import sys
import uuid

import pytest

import wsi
from tests.helpers import write_small_slide
from wsi.imaging.boxes import Box
from wsi.pipeline.fingerprint import compute_fingerprint, is_comparable_key

# Each script defines `f`, and behaves differently for each value of `%d`.
SCRIPTS = [
    "def f(): return %d",
    "def f(x=%d): return x",
    "def g(): return %d\ndef f(): return g()",
    "g, f = lambda: 0, lambda: %d",
    "f, g = lambda: %d, lambda: 0",
    "f = (lambda: lambda: %d)()",
    "f = (lambda t: lambda: t)(%d)",
    "def f(): return f.t\nf.t = %d",
    "from functools import partial\nf = partial(max, %d)",
    "class C:\n    T = %d\ndef f(): return C.T",
    "class C:\n    t: int = %d\n    def m(s, x: int) -> int: return s.t\nf = C().m",
    "class C:\n    def __call__(s): return %d\nf = C()",
    "class C:\n    __slots__ = ['t']\n    def __call__(s): return s.t\nf = C()\nf.t = %d",
    "class C:\n    @staticmethod\n    def t(): return %d\ndef f(): return C.t()",
    "class C:\n    @classmethod\n    def t(c): return %d\ndef f(): return C.t()",
    "class C:\n    @staticmethod\n    def __new__(c): return %d\ndef f(): return C()",
    "class C:\n    @property\n    def t(s): return %d\nc = C()\ndef f(): return c.t",
    "import functools\n@functools.lru_cache\ndef t(): return %d\ndef f(): return t()",
    "import enum\nclass E(enum.Enum):\n    A = %d\n    B = 9\nS = {E.A, E.B}\ndef f(): return S",
    "from dataclasses import *\n@dataclass\nclass D:\n    t: int = %d\ndef f(): return D().t",
    "from dataclasses import *\n@dataclass(slots=True)\nclass D:\n"
    "    t: int = field(default_factory=lambda: %d)\ndef f(): return D().t",
    "import typing\nclass N(typing.NamedTuple):\n    t: int = %d\ndef f(): return N().t",
    "import pydantic\nclass P(pydantic.BaseModel):\n    t: int = %d\ndef f(): return P().t",
    "import numpy\n@numpy.vectorize\ndef t(x): return %d\ndef f(): return t(0)",
    "import numba\n@numba.njit\ndef f(): return %d",
    "import numpy\nW = numpy.full(3, %d)\ndef f(): return numpy.sum(W)",
    "import pandas\nT = pandas.DataFrame({'a': [%d], 'b': ['x']})\ndef f(): return T",
    "import re, pathlib\nV = re.compile('%d'), pathlib.Path('a')\ndef f(): return V",
    "import logging, threading\nV = logging.getLogger(), threading.Lock(), %d\ndef f(): return V",
    "S = {'a', 'b', 'c', %d}\ndef f(x): return x in S or x in {'d', 'e', 'f'}",
]


def compute_key(source, *, has_source=True, **variables):
    """Run `source` as a notebook runs a cell, and return the key of its function `f`."""
    filename = f"<cell {uuid.uuid4()}>"
    if has_source:
        linecache.cache[filename] = len(source), None, source.splitlines(keepends=True), filename
    namespace = {"__name__": "__main__", **variables}
    for statement in ast.parse(source).body:
        exec(compile(ast.Module([statement], []), filename, "exec"), namespace)
    return compute_fingerprint(namespace["f"]).key


@pytest.mark.parametrize("has_source", [True, False])
@pytest.mark.parametrize("script", SCRIPTS)
def test_key_changes_with_code_and_values_but_not_with_position(script, has_source):
    sources = script % 1, "\n# comment\n" + script % 1, script % 2
    original, moved, edited = (compute_key(text, has_source=has_source) for text in sources)
    assert original == moved != edited


def test_keys_do_not_depend_on_process_or_hash_seed():
    command = f"from {__name__} import *; print([compute_key(s % 1) for s in SCRIPTS])"
    expected = str([compute_key(script % 1) for script in SCRIPTS])
    for seed in "12":
        environment = os.environ | {"PYTHONHASHSEED": seed, "PYTHONPATH": os.pathsep.join(sys.path)}
        output = subprocess.check_output(
            [sys.executable, "-c", command], env=environment, text=True
        )
        assert output.strip() == expected


def test_key_is_constant_across_versions_of_python_and_wsi():
    source = """
import wsi
from dataclasses import dataclass
from wsi import open_slide

@dataclass
class Settings:
    threshold: int = 120

SETTINGS = Settings()

def f(tile):
    import math
    return wsi.Slide, open_slide, BOX, f"{math.pi:.2f}", tile.rgb < SETTINGS.threshold
"""
    # A different value here would prevent every stored run from resuming.
    assert compute_key(source, BOX=Box(0, 0, 1, 1)) == "v2:add3bedf0632266f"


def test_key_ignores_docstrings_and_globals_named_like_attributes():
    assert compute_key("def f(t): return t.rgb") == compute_key(
        "rgb = 1\ndef f(t):\n    'Return the pixels.'\n    return t.rgb"
    )


def test_key_uses_the_loaded_code_after_its_file_is_edited(tmp_path):
    path, keys = tmp_path / "script.py", []
    path.write_text("def f(): return 3")
    for value in 1, 2:
        namespace = {}
        exec(compile(f"def f(): return {value}", path, "exec"), namespace)
        keys.append(compute_fingerprint(namespace["f"]).key)
    assert keys[0] != keys[1]


def test_key_of_a_torch_module_depends_on_its_weights():
    torch = pytest.importorskip("torch")

    def compute_module_key(seed):
        torch.manual_seed(seed)
        return compute_fingerprint(torch.nn.Linear(2, 2).bfloat16()).key

    assert compute_module_key(1) == compute_module_key(1) != compute_module_key(2)


def test_key_of_a_captured_slide_does_not_change_with_use(tmp_path):
    slide = wsi.open_slide(write_small_slide(tmp_path / "a.tif"))
    key = compute_fingerprint(slide).key
    slide.plane(0.5).read()
    assert compute_fingerprint(slide).key == key


def test_only_current_keys_are_comparable():
    assert is_comparable_key(compute_key("def f(): pass"))
    assert not is_comparable_key("0123456789abcdef")
    assert not is_comparable_key(None)
