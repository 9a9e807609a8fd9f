"""``python -m wsi.jit MODULE...``: compile the uncached kernels that the modules define."""

import importlib
import sys

from wsi import startup
from wsi.jit.kernels import list_kernels

startup.tune_own_process()
for module_name in sys.argv[1:]:
    importlib.import_module(module_name)
# The second pass covers the kernels of a concurrent process that was killed.
for blocking in False, True:
    for kernel in list_kernels():
        kernel.ensure_cached(blocking=blocking)
