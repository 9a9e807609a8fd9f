import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from PIL import Image

import wsi
from wsi.slides.readers import images


def test_each_image_is_decoded_once_by_interleaved_threads(tmp_path):
    barrier, miss_count = threading.Barrier(4, timeout=30), images._decode_image.cache_info().misses

    def read_repeatedly(value):
        Image.fromarray(np.full((8, 8, 3), value, np.uint8)).save(path := tmp_path / f"{value}.png")
        plane = wsi.open_slide(path).plane()
        for _ in range(3):
            barrier.wait()
            assert (plane.read() == value).all()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(read_repeatedly, range(4)))
    assert images._decode_image.cache_info().misses - miss_count == 4
