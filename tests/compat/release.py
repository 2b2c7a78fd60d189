"""The files of release 0.1.0, taken from git's history."""

import io
import os
import subprocess
import zipfile
from pathlib import Path

import pytest

COMMIT = "44a1772"
# nox runs a copy of the tests, away from the checkout, and says where that is.
REPOSITORY = os.environ.get("ACTORS_REPOSITORY", Path(__file__).parents[2])


def released(*paths):
    """An archive of these files and folders. Skips the test, or module, if git cannot give it."""
    command = ["git", "-C", REPOSITORY, "archive", "--format=zip", COMMIT, *paths]
    try:
        done = subprocess.run(command, capture_output=True, check=True)
    except (FileNotFoundError, subprocess.CalledProcessError):
        reason = f"release 0.1.0 (commit {COMMIT}) is not in the git history of {REPOSITORY}"
        pytest.skip(reason, allow_module_level=True)
    return zipfile.ZipFile(io.BytesIO(done.stdout))
