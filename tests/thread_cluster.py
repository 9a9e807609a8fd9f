"""A Dask cluster in the current process, which starts faster than worker processes."""

from contextlib import ExitStack, contextmanager

from distributed.comm import inproc

from wsi.engine import local


@contextmanager
def start_thread_cluster(thread_count):
    """Yield a client of one worker with `thread_count` threads."""
    # Dask otherwise looks up the route to a public address to name its queues, with no opt-out.
    inproc.global_manager._ip = "127.0.0.1"
    options = {"n_workers": 1, "threads_per_worker": thread_count, "processes": False}
    with ExitStack() as stack:
        yield local.start_cluster(stack, **options, memory_limit=None, silence_logs=False)
