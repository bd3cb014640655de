"""Suites that pin other versions of our libraries. Each gets a Python environment of its own."""

import shutil
import subprocess
import sys
from pathlib import Path

import filelock
from uv import find_uv_bin

from robopolicy.errors import UserError, look_up
from robopolicy.files import cache_folder

SUITES = {
    "metaworld": ("metaworld>=3.1,<3.2", "packaging"),
    "nexus": ("so101-nexus>=0.10,<0.11",),
    "libero": ("hf-libero>=0.1,<0.2", "gymnasium"),
}


def install(suite: str) -> Path:
    """Make the suite's environment, unless it is there already, and return its Python."""
    packages, folder = look_up("suite", suite, SUITES), _folder(suite)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(f"{folder}.lock"):
        if not _is_ready(suite):
            shutil.rmtree(folder, ignore_errors=True)
            _uv(folder, "venv", "--no-project", "--python", sys.executable, folder)
            _uv(folder, "pip", "install", "--compile-bytecode", "--python", folder, *packages)
            (folder / "ready").write_text(" ".join(packages))
    return python_for(suite)


def python_for(suite: str) -> Path:
    if not _is_ready(suite):
        raise UserError(f"{suite} runs in an environment of its own. Make it with: robopolicy setup {suite}")
    return _folder(suite) / "bin" / "python"


def _folder(suite: str) -> Path:
    return cache_folder() / "suites" / suite


def _is_ready(suite: str) -> bool:
    mark = _folder(suite) / "ready"
    return mark.is_file() and mark.read_text() == " ".join(SUITES[suite])


def _uv(folder: Path, *words: Path | str) -> None:
    done = subprocess.run([find_uv_bin(), "--quiet", *words], cwd=folder.parent, capture_output=True, text=True)
    if done.returncode:
        raise UserError(f"{folder.name} could not be installed: {' '.join(done.stderr.split())[-600:]}")
