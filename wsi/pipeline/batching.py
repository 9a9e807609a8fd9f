"""Feed batches of tiles to a function, and decode the next batch while it runs."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from itertools import batched

from wsi.engine import gpus
from wsi.slides.tiles import Tile, TileBatch


def decode_batch(batch: TileBatch) -> TileBatch:
    """Return `batch` with its pixels decoded."""
    _ = batch.rgb
    return batch


def prefetch_batches[T](
    tiles: Iterable[Tile], batch_size: int, load: Callable[[TileBatch], T]
) -> Iterator[T]:
    """Yield `load(batch)` for each batch of `tiles`. The next one is loaded on another thread."""
    batches = map(TileBatch, batched(tiles, batch_size, strict=False))
    with ThreadPoolExecutor(1) as pool:
        yield from pool.map(load, batches, buffersize=1)


def feed_function(
    function: Callable[[Tile | TileBatch], None],
    tiles: Iterable[Tile],
    batch_size: int | None,
    resources: Mapping[str, float] | None,
) -> None:
    """Call `function` on each of `tiles`, or on each batch if there is a `batch_size`."""
    if batch_size:
        for batch in prefetch_batches(tiles, batch_size, decode_batch):
            call_function(resources, function, batch)
        return
    for tile in tiles:
        if gpus.is_requested(resources):
            # Decode on the task's thread, so that the GPU thread only computes.
            _ = tile.rgb
        call_function(resources, function, tile)


def call_function[T](
    resources: Mapping[str, float] | None, function: Callable[..., T], *arguments: object
) -> T:
    """Call `function`, on the process's GPU thread if the task's `resources` include a GPU."""
    if gpus.is_requested(resources):
        return gpus.call_on_gpu_thread(function, *arguments)
    return function(*arguments)
