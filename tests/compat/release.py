"""The files of earlier releases, taken from git's history."""

import io
import os
import subprocess
import zipfile
from pathlib import Path

import pytest

COMMITS = {"0.1.0": "44a1772", "0.2.0": "5322200"}
# nox runs a copy of the tests, away from the checkout, and says where that is.
REPOSITORY = os.environ.get("ACTORS_REPOSITORY", Path(__file__).parents[2])


def released(version, *paths):
    """An archive of these files and folders. Without git's history, only CI fails for it."""
    command = ["git", "-C", REPOSITORY, "archive", "--format=zip", COMMITS[version], *paths]
    try:
        done = subprocess.run(command, capture_output=True, check=True)
    except (FileNotFoundError, subprocess.CalledProcessError):
        reason = f"release {version} is not in the git history of {REPOSITORY}"
        if os.environ.get("CI"):
            pytest.fail(reason)
        pytest.skip(reason, allow_module_level=True)
    return zipfile.ZipFile(io.BytesIO(done.stdout))
