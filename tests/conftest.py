import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import settings

import robopolicy
from robopolicy.cli.main import main

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keep the frame cache and the daemon's socket away from the user's own."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ROBOPOLICY_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("ROBOPOLICY_SOCKET", str(tmp_path_factory.mktemp("s") / "ctl"))
        yield


@pytest.fixture(scope="session")
def shared_data():
    """Real third-party files, read in place."""
    path = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not path.is_dir():
        pytest.skip("../shared/data is absent")
    return path


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.out, self.err
        return json.loads(self.out)

    def refused(self, *phrases):
        """Whether this is a user's error: status 2, no result, no traceback, and a message with every phrase."""
        message = " ".join(self.err.split())
        assert (self.status, self.out) == (2, ""), self
        assert "Traceback" not in message
        for phrase in phrases:
            assert phrase in message
        return True


@pytest.fixture
def cli(capsys):
    """Run the command line in this process."""

    def run(*words):
        capsys.readouterr()
        try:
            status = main([str(word) for word in words])
        except SystemExit as stop:
            status = stop.code
        return Outcome(status, *capsys.readouterr())

    return run


@pytest.fixture
def browser_page():
    """A page in the system's Chromium that fails the test on any script error."""
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium")
    if chromium is None:
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        page = browser.new_page(offline=True)
        errors = []
        page.on("pageerror", lambda error: errors.append(error))
        yield page
        browser.close()
    assert not errors


@pytest.fixture(scope="session")
def demonstrations(tmp_path_factory, private_cache):
    path = tmp_path_factory.mktemp("demonstrations") / "data"
    robopolicy.collect("so101-pick-place", out=path, episodes=3, image_size=32)
    return path


@pytest.fixture(scope="session")
def cloned_run(tmp_path_factory, demonstrations):
    """A briefly trained camera policy: real in every part, though it rarely succeeds."""
    path = tmp_path_factory.mktemp("cloned") / "run"
    robopolicy.train("flow", data=[demonstrations], out=path, steps=100, image_size=32, width=64, batch_size=32)
    return path


@pytest.fixture(scope="session")
def bundle_folder(tmp_path_factory, cloned_run):
    path = tmp_path_factory.mktemp("exported") / "bundle"
    robopolicy.export_bundle(cloned_run, out=path, precision="int8")
    return path
