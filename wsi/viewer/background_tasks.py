"""Background tasks: rewriting cohort tables, remeasuring slides and training compartments."""

import pickle
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable

from wsi import storage
from wsi.errors import WsiError
from wsi.pipeline import cohort_files
from wsi.study.state import Study
from wsi.study.store import Store
from wsi.types import Json
from wsi.viewer import task_process

# Corrections arrive in bursts, so both tasks are debounced.
_TABLE_DELAY_S, _MEASUREMENT_DELAY_S = 0.5, 2


class DebouncedTask:
    """A function that runs on a background thread, `delay_s` seconds after the latest request.

    One run serves all earlier requests. `function` returns an error message, or None on success.
    """

    def __init__(self, function: Callable[[], str | None], delay_s: float) -> None:
        self._function, self._delay_s = function, delay_s
        self._lock, self._requested_at = threading.Lock(), 0.0
        self._thread: threading.Thread | None = None
        self.error: str | None = None

    @property
    def is_busy(self) -> bool:
        return self._thread is not None

    def request_run(self) -> None:
        """Request a run, and restart the delay."""
        with self._lock:
            self._requested_at = time.monotonic()
            if self._thread is None:
                self._thread = threading.Thread(target=self._run_until_idle, daemon=True)
                self._thread.start()

    def _run_until_idle(self) -> None:
        while True:
            while (remaining_s := self._requested_at + self._delay_s - time.monotonic()) > 0:
                time.sleep(min(remaining_s, 0.1))
            served_request_at = self._requested_at
            try:
                self.error = self._function()
            except Exception as error:
                self.error = str(error) if isinstance(error, WsiError) else repr(error)
            with self._lock:
                if served_request_at == self._requested_at:
                    self._thread = None
                    return

    def flush_requests(self) -> None:
        """Run any pending request immediately, and wait for it to complete."""
        self._delay_s = 0
        if thread := self._thread:
            thread.join()


class BackgroundTasks:
    """The debounced tasks that keep the study in `store` consistent with its corrections."""

    def __init__(
        self, store: Store, get_study: Callable[[], Study], expire_study: Callable[[], None]
    ) -> None:
        self._get_study, self._expire_study = get_study, expire_study
        self._store, self._storage_options = store, storage.get_storage_options()
        self._process: subprocess.Popen[bytes] | None = None
        self._is_closing = False
        self.table_update = DebouncedTask(self._write_tables, _TABLE_DELAY_S)
        self.remeasurement = DebouncedTask(self._remeasure_slides, _MEASUREMENT_DELAY_S)
        self.training = DebouncedTask(self._train_compartments, 0)
        # A slide that is remeasured with the previous model must not replace a new prediction.
        self._process_lock = threading.Lock()
        self._first_slide: str | None = None
        self._model_url: str | None = None

    def _write_tables(self) -> None:
        with storage.use_storage_options(self._storage_options):
            cohort_files.update_cohort_files(self._store, report=False, previous=self._get_study())

    def _remeasure_slides(self) -> str | None:
        with self._process_lock:
            return self._run_process("remeasure_slides", self._store.url)

    def _train_compartments(self) -> str | None:
        with self._process_lock:
            self._model_url = (
                f"{self._store.url}/compartments-{time.strftime('%Y%m%d-%H%M%S')}.model"
            )
            try:
                return self._run_process(
                    "train_compartments", self._store.url, self._model_url, self._first_slide
                )
            finally:
                self._model_url = None

    def request_training(self, first_slide: str | None) -> None:
        """Train and apply a compartment model. This interrupts the previous model's predictions."""
        self._first_slide = first_slide
        process = self._process if self._model_url else None
        self.training.request_run()
        if process:
            process.send_signal(signal.SIGINT)

    def get_training_state(self) -> Json:
        """Return the phase of the running training, or the error of the last one."""
        if not self.training.is_busy:
            return {"phase": None, "error": self.training.error}
        has_model = (url := self._model_url) and storage.path_exists(url)
        return {"phase": "predicting" if has_model else "training", "error": None}

    def _run_process(self, function_name: str, *arguments: object) -> str | None:
        """Run a task in a subprocess, which keeps the server responsive and its memory use low."""
        if self._is_closing:
            return None
        request = pickle.dumps((function_name, arguments, self._storage_options))
        self._process = process = subprocess.Popen(
            [sys.executable, "-P", "-m", task_process.__name__],
            stdin=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )
        stderr_lines = process.communicate(request)[1].decode(errors="replace").splitlines()
        self._expire_study()
        if process.returncode == 0:
            return None
        if process.returncode == 1 and stderr_lines:
            return stderr_lines[-1]
        return f"the background process exited with status {process.returncode}"

    def close(self) -> None:
        """Flush the tables and interrupt the subprocess."""
        self._is_closing = True
        if self.remeasurement.is_busy:
            print("Some corrections are not measured yet; run wsi review OUT.", file=sys.stderr)
        if self.training.is_busy:
            print("The compartments are not finished; train them again.", file=sys.stderr)
        if self._process:
            self._process.send_signal(signal.SIGINT)
        for task in (self.table_update, self.remeasurement, self.training):
            task.flush_requests()
