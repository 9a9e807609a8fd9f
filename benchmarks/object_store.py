"""The requests that a study in a bucket costs, on SeaweedFS, beside the previous release.

It needs `weed` on the PATH. With the argument ``large``, it also measures a synthetic study.
"""

import os
import re
import socket
import socketserver
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress

import fsspec

from benchmarks import cohort, inputs
from benchmarks.common import (
    SOURCES,
    build_python_command,
    measure_command,
    print_row,
    reset_scratch_directory,
)

HOST, S3_PORT = "127.0.0.1", 18433
SLIDE_COUNTS = 20, 40
LARGE_SLIDE_COUNT = 10_000
_REQUEST_LINE = re.compile(rb"(GET|HEAD|PUT|POST|DELETE) (\S+) HTTP/1\.1\r\n")


class CountingProxy(socketserver.BaseRequestHandler):
    """Forwards a connection to the S3 server, and appends each request to `server.requests`."""

    def handle(self):
        with socket.create_connection((HOST, S3_PORT)) as upstream, suppress(OSError):
            threading.Thread(target=self.forward_responses, args=[upstream], daemon=True).start()
            while data := self.request.recv(2**20):
                self.server.requests += _REQUEST_LINE.findall(data)
                upstream.sendall(data)

    def forward_responses(self, upstream):
        with suppress(OSError):
            while data := upstream.recv(2**20):
                self.request.sendall(data)


@contextmanager
def start_object_store():
    """Start SeaweedFS on loopback. Yield its file system and the list of proxied requests."""
    (directory := reset_scratch_directory("seaweedfs")).mkdir()
    flags = (
        f"-dir={directory} -s3 -ip={HOST} -ip.bind={HOST} -master.telemetry=false "
        f"-s3.port={S3_PORT} -master.port=19433 -volume.port=18180 -filer.port=18988 "
        "-s3.port.iceberg=0 -volume.max=100 -master.volumeSizeLimitMB=64"
    )
    proxy = socketserver.ThreadingTCPServer((HOST, 0), CountingProxy)
    proxy.requests, proxy.daemon_threads = [], True
    threading.Thread(target=proxy.serve_forever, daemon=True).start()
    os.environ |= {
        "AWS_ACCESS_KEY_ID": "testing",
        "AWS_SECRET_ACCESS_KEY": "testing",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ENDPOINT_URL": f"http://{HOST}:{proxy.server_address[1]}",
    }
    streams = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(["weed", "server", *flags.split()], cwd=directory, **streams) as server:
        try:
            # SeaweedFS blocks writes for about 15 s after its port opens.
            time.sleep(20)
            file_system = fsspec.filesystem("s3", use_listings_cache=False)
            file_system.mkdir("lab")
            yield file_system, proxy.requests
        finally:
            server.kill()


def count_requests(requests, label, *arguments):
    """Run a command of the code `label`, and return its request count and resource usage."""
    requests.clear()
    command = [*build_python_command(SOURCES[label]), "-m", "wsi", *arguments]
    usage = measure_command(*command)
    return len(requests), usage


def measure_further_slides(file_system, requests, label):
    counts = []
    for slide_count in SLIDE_COUNTS:
        scans, out = f"s3://lab/scans{slide_count}", f"s3://lab/{label}{slide_count}"
        for path in inputs.build_small_images(slide_count).iterdir():
            file_system.put_file(str(path), f"{scans}/{path.name}")
        run = "nuclei", "--stain", "he", scans, "-o", out
        commands = run, run, ("status", out)
        request_counts = [count_requests(requests, label, *command)[0] for command in commands]
        counts.append([*request_counts, len(file_system.find(out))])
    further_count = SLIDE_COUNTS[1] - SLIDE_COUNTS[0]
    print_row(
        label, *((large - small) / further_count for small, large in zip(*counts, strict=True))
    )


def measure_large_study(file_system, requests):
    directory = cohort.build_study(SOURCES["current"], LARGE_SLIDE_COUNT)
    out = "s3://lab/large"
    file_system.put(f"{directory}/.wsi", f"{out}/.wsi", recursive=True)
    run = "nuclei", f"s3://lab/scans{SLIDE_COUNTS[0]}", "-o", out, "--shard"
    print_row(f"{LARGE_SLIDE_COUNT} synthetic slides", "requests", "s", "CPU s", "peak MB")
    for name, arguments in {
        "first status": ("status", out),
        "status": ("status", out),
        "first shard of one slide": (*run, f"1/{SLIDE_COUNTS[0]}"),
        "another shard": (*run, f"2/{SLIDE_COUNTS[0]}"),
    }.items():
        print_row(name, *count_requests(requests, "current", *arguments))


def main():
    with start_object_store() as (file_system, requests):
        print_row("for each further slide", "first run", "rerun", "status", "objects")
        for label in SOURCES:
            measure_further_slides(file_system, requests, label)
        if "large" in sys.argv:
            measure_large_study(file_system, requests)


if __name__ == "__main__":
    main()
