"""Entry point of the subprocess in which the viewer runs a function of `wsi.viewer.analysis_tasks`.

It reads the pickled function name, arguments and storage options from stdin, which keeps
credentials off the command line. On failure it exits with status 1, and the last line of stderr
gives the cause.
"""

import pickle
import sys

from wsi.startup import tune_own_process


def main() -> None:
    tune_own_process()
    # Imported here because the process settings must be applied before NumPy loads.
    from wsi import storage
    from wsi.errors import WsiError
    from wsi.viewer import analysis_tasks

    function_name, arguments, storage_options = pickle.load(sys.stdin.buffer)
    with storage.use_storage_options(storage_options):
        try:
            errors = getattr(analysis_tasks, function_name)(*arguments)
        except WsiError as error:
            errors = [str(error)]
    if errors:
        sys.exit(errors[-1].partition("\n")[0])


if __name__ == "__main__":
    main()
