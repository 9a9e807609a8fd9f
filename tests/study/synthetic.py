"""Studies of many slides without their files, and a record of the documents that are read."""

import json
from contextlib import contextmanager
from unittest import mock

from wsi.study.store import Store


def add_slide_copies(out, count):
    """Copy the documents of slide ``a`` to `count` slides named s0, s1 and so on."""
    slide = json.loads((out / ".wsi/slides/a.json").read_text())
    record = json.loads((out / ".wsi/records/a.nuclei.json").read_text())
    for index in range(count):
        name = f"s{index}"
        location = {"source": f"/scans/{name}.svs", "address": name}
        copy = slide | {
            "name": name,
            "place": location,
            "content": name,
            "listings": [{"patient": name}],
        }
        (out / f".wsi/slides/{name}.json").write_text(json.dumps(copy))
        (out / f".wsi/records/{name}.nuclei.json").write_text(json.dumps(record | {"slide": name}))


@contextmanager
def record_document_reads():
    """Yield a list that receives ``COLLECTION/NAME`` for each document that this process reads."""
    names, read_content = [], Store.read_content

    def record_read(store, collection, name):
        names.append(f"{collection}/{name}")
        return read_content(store, collection, name)

    with mock.patch.object(Store, "read_content", record_read):
        yield names
