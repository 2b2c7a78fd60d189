"""Sessions. Plain `nox` runs lint, types and tests on the Python that runs it."""

import shutil
from pathlib import Path

import nox

nox.options.sessions = ["lint", "types", "tests"]
nox.options.reuse_venv = "yes"
nox.options.default_venv_backend = "uv|virtualenv"  # uv installs in seconds what takes pip minutes.

PROJECT = nox.project.load_toml("pyproject.toml")
EXTRAS = PROJECT["project"]["optional-dependencies"]
PYTHONS = nox.project.python_versions(PROJECT)

# What a new Python is most likely to break: asyncio's insides, annotations and the first program.
# Django 6 needs a newer Python than the oldest that we support, so its tests run here too.
SMOKE_TESTS = [
    "tests/store/test_host_asyncio.py",
    "tests/tasks/test_tasks.py",
    "tests/client/test_transactions.py",
    "tests/client/test_connections.py",
    "tests/django/test_project.py::test_the_example_and_the_app_under_pytest_django[sqlite]",
    "tests/django/test_project.py::test_the_backend_for_django_tasks[sqlite]",
    "tests/docs/test_examples_checksum.py::test_prints_what_sha256sum_does",
]


def group(name):
    return nox.project.dependency_groups(PROJECT, name)


def install_wheel(session, *requirements):
    """Install the package as users get it, and leave the source tree so that it is not imported."""
    # Both pip and uv build a wheel from a directory, afresh each time.
    session.install(f".[{','.join(EXTRAS)}]", *requirements)
    scratch = Path(session.create_tmp()).resolve()
    shutil.rmtree(scratch)
    for directory in ("tests", "examples", "docs"):
        shutil.copytree(
            directory, scratch / directory, ignore=shutil.ignore_patterns("__pycache__")
        )
    for file in ("pyproject.toml", "README.md", "CHANGELOG.md", "LICENSE"):
        shutil.copy(file, scratch)
    # The tests that run the released code take it from the history, which is not copied.
    session.env["ACTORS_REPOSITORY"] = str(Path.cwd())
    # Tests start hundreds of processes, which would each compile every module.
    session.env["PYTHONDONTWRITEBYTECODE"] = None
    session.chdir(scratch)


def run_pytest(session, *arguments):
    # Tests often wait, so three keep two cores busy. One that runs out takes another's tests.
    parallel = ["-n", "3", "--dist", "worksteal"]
    session.run("python", "-m", "pytest", "-q", *parallel, *arguments, *session.posargs)


@nox.session
def lint(session):
    session.install(*group("lint"))
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("lint-imports", env={"PYTHONPATH": "."})


@nox.session
def types(session):
    session.install("-e", f".[{','.join(EXTRAS)}]", *group("types"))
    session.run("mypy")


@nox.session
def tests(session):
    """Every test but the long ones."""
    install_wheel(session, *group("test"))
    run_pytest(session)


@nox.session
def long(session):
    """The tests marked `long`: large inputs, long outages, more repeats, and pyright."""
    install_wheel(session, *group("long"))
    run_pytest(session, "-m", "long")


@nox.session(python=PYTHONS)
def python(session):
    """The tests on each supported Python, or on one: nox -s python-3.14"""
    tests(session)


@nox.session(python=PYTHONS[-1])
def smoke(session):
    """A few of the tests, on the newest supported Python."""
    install_wheel(session, *group("smoke"))
    run_pytest(session, *SMOKE_TESTS)


@nox.session
def lowest(session):
    """The tests, on the lowest version of each dependency that pyproject.toml allows."""
    declared = [*PROJECT["project"]["dependencies"], *(r for rs in EXTRAS.values() for r in rs)]
    pins = [requirement.split(",")[0].replace(">=", "==") for requirement in declared]
    install_wheel(session, *pins, *group("test"))
    run_pytest(session)


@nox.session
def bench(session):
    """Ratios against peers. Run nothing else meanwhile."""
    install_wheel(session, *group("bench"))
    session.run("python", "-m", "tests.bench", *session.posargs)


@nox.session
def soak(session):
    """A million jobs through hundreds of kills, on each database."""
    install_wheel(session, *group("test"))
    session.run("python", "-m", "tests.soak", *session.posargs)


@nox.session
def soak_workflows(session):
    """Workflows that pay, through a hundred kills, on each database."""
    install_wheel(session)
    session.run("python", "-m", "tests.soak_workflows", *session.posargs)


@nox.session
def soak_upgrade(session):
    """A million jobs of release 0.1.0 through killed migrations, on each database."""
    install_wheel(session, *group("test"))
    session.run("python", "-m", "tests.soak_upgrade", *session.posargs)


@nox.session
def soak_copy(session):
    """A million jobs from SQLite to PostgreSQL and back, through a kill each way."""
    install_wheel(session, *group("test"))
    session.run("python", "-m", "tests.soak_copy", *session.posargs)


@nox.session
def simulate(session):
    """More seeds of the simulation than the tests run: nox -s simulate -- FIRST LAST"""
    install_wheel(session)
    session.run("python", "-m", "tests.simulation", *(session.posargs or ["40", "5039"]))
