from contextlib import contextmanager

import pytest

from tests.helpers import launch_chromium
from tests.viewer.browser_session import BrowserSession, run_viewer_in_thread
from wsi.viewer import analysis_tasks
from wsi.viewer.background_tasks import BackgroundTasks


@pytest.fixture(scope="package")
def browser():
    """One Chromium instance for all tests of the viewer, none of which runs its own event loop."""
    with launch_chromium() as instance:
        yield instance


@pytest.fixture
def open_tab(browser, caplog):
    """A function that opens a tab. All tabs of a test share their storage."""
    errors, context = [], browser.new_context(viewport={"width": 1300, "height": 800})
    context.set_default_timeout(60_000)
    yield lambda: BrowserSession(context, errors)
    context.close()
    assert errors == []
    assert not [record for record in caplog.get_records("call") if record.exc_info]


@pytest.fixture
def open_session(open_tab):
    """A context manager that starts a server, and yields a tab that is signed in to it."""

    @contextmanager
    def start_session(out, reviewer="Ann", server=run_viewer_in_thread, **options):
        with server(out, **options) as address:
            session = open_tab()
            session.sign_in(address, reviewer)
            yield session
            session.page.close()

    return start_session


@pytest.fixture
def manual_remeasurement(monkeypatch):
    """A patch that leaves corrected slides stale until the test calls `wsi.review`."""
    monkeypatch.setattr(BackgroundTasks, "_remeasure_slides", lambda _: None)


@pytest.fixture
def run_tasks_in_process(monkeypatch):
    """A function after which background tasks run in this process, which saves their startup."""

    def run_task(background_tasks, name, *arguments):
        errors = getattr(analysis_tasks, name)(*arguments)
        background_tasks._expire_study()
        return "".join(errors) or None

    return lambda: monkeypatch.setattr(BackgroundTasks, "_run_process", run_task)
