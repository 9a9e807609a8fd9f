import os
import subprocess
import sys

from azure.core.exceptions import ClientAuthenticationError, ServiceRequestError

from wsi import storage

# The script sends no request. A finalizer that is created before fsspec is imported makes all
# finalizers run after fsspec has stopped its event loop.
SCRIPT = """
import weakref
weakref.finalize(weakref, int)
from wsi import storage

storage.get_file_system("az://scans/a.svs")
storage.get_file_system("simplecache::az://scans/a.svs")
storage.open_zarr_store("az://scans/a.zarr")
"""


def test_process_that_used_azure_exits_without_a_traceback():
    connection = "AccountName=lab;AccountKey=a2V5;BlobEndpoint=http://127.0.0.1:1/lab"
    process = subprocess.run(
        [sys.executable, "-c", SCRIPT],
        env=os.environ | {"AZURE_STORAGE_CONNECTION_STRING": connection},
        capture_output=True,
        text=True,
    )
    assert (process.returncode, process.stderr) == (0, "")


def test_missing_azure_credentials_are_not_retried():
    assert not storage.is_transient_error(ClientAuthenticationError("no token"))
    assert storage.is_transient_error(ServiceRequestError("connection refused"))
