"""The `wsi` command: argument parsing, API calls and output. Slow imports are deferred."""

import logging
import sys
from contextlib import suppress

from wsi import startup
from wsi.errors import UsageError, WsiError

_SIGINT_EXIT_CODE = 130


def main() -> None:
    """Run the command in `sys.argv`. Exit with 0 on success, 1 on failure, 2 on a usage error."""
    startup.tune_own_process()
    _configure_logging()
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        with startup.pause_garbage_collection():
            from wsi.cli.commands import build_app

            app = build_app(sys.argv[1:])
        app(prog_name="wsi")
    except WsiError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)
    except SystemExit as exit_request:
        if exit_request.code == _SIGINT_EXIT_CODE:
            print("interrupted; run the same command again to resume", file=sys.stderr)
        raise


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Read sys.stderr on each call: the progress bar replaces it while it is displayed.
        # A closed terminal must not end the run.
        with suppress(OSError, ValueError):
            prefix = "error: " if record.levelno >= logging.ERROR else ""
            print(prefix + record.getMessage(), file=sys.stderr)


def _configure_logging() -> None:
    logger = logging.getLogger("wsi")
    logger.handlers, logger.propagate = [_StderrHandler()], False
    logger.setLevel(logging.INFO)
    # These libraries log each error before they raise it.
    for name in "tifffile", "azure.identity":
        logging.getLogger(name).setLevel(logging.CRITICAL)
