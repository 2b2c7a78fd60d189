"""A name stands for one function, and producers and workers agree on it."""

import importlib
import os
import subprocess
import sys
import textwrap

import pytest

import actors
from actors.cli.modules import tasks_in
from tests.support.waiting import result


def write(folder, files):
    for name, source in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(source))


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Imports the given source as the module `program`, beside any other modules."""
    monkeypatch.syspath_prepend(tmp_path)

    def load(source, **others):
        sources = {"program": source, **others}
        write(
            tmp_path,
            {
                f"{x}.py": f"import actors, functools\n{textwrap.dedent(y)}"
                for x, y in sources.items()
            },
        )
        return importlib.import_module("program")

    yield load
    for name in ("program", "helpers"):
        sys.modules.pop(name, None)


HELPERS = """
    def timed(function):
        def wrapper(*args, **kwargs):
            return function(*args, **kwargs)
        return wrapper

    def renamed(function):
        wrapper = timed(function)
        wrapper.__name__ = function.__name__
        return wrapper

    def logged(function):
        return functools.wraps(function)(timed(function))

    def timed_task(function):
        def wrapper(*args):
            return function(*args)
        return actors.task(wrapper)

    def scaler(factor, **options):
        @actors.task(**options)
        def scale(n):
            return n * factor
        return scale

    def named_scaler(factor):
        def scale(n):
            return n * factor
        scale.__name__ = f"times_{factor}"
        return actors.task(scale)

    class Mailer:
        def send(self): ...
        @classmethod
        def flush(cls): ...
"""
SCALER = "def make(k):\n  @actors.task\n  def scale(n): return n * k\n  return scale\n"


@pytest.mark.parametrize(
    "source",
    [
        "@actors.task\n@timed\ndef f(): ...",
        "@actors.task(priority=1)\n@logged\n@timed\ndef f(): ...",
        "@actors.task\n@renamed\ndef f(): ...",
        "@timed_task\ndef f(): ...",
        "def declare():\n  @actors.task\n  @timed\n  def f(): ...\ndeclare()",
        "double = scaler(2)",
        SCALER + "double, triple = make(2), make(3)",
        SCALER + "tasks = [make(k) for k in (2, 3)]",
        "for k in (2, 3):\n  @actors.task\n  def scale(n, k=k): return n * k",
        "a = actors.task(lambda: 1)\nb = actors.task(lambda: 2)",
        "def f():\n  actors.task(lambda: 1)\n  actors.task(lambda: 2)\ndef g(): f()\ng()",
        "send = actors.task(Mailer().send)",
        "class Bulk(Mailer): ...\nflush = actors.task(Bulk.flush)",
        "class A:\n  def f(self): ...\nx, y = actors.task(A().f), actors.task(A().f)",
        "class A:\n  @actors.task\n  def f(): ...\nclass B:\n  @actors.task\n  def f(): ...",
        "".join(f"def {x}():\n  @actors.task\n  def f(): ...\n{x}()\n" for x in "ab"),
    ],
)
def test_a_name_that_could_mean_two_functions_is_refused(load, source):
    with pytest.raises(actors.ConfigError, match=r"@task\(name="):
        load(f"from helpers import *\n{source}", helpers=HELPERS)


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("@actors.task\n@logged\ndef f(): ...", "program.f"),
        ("@actors.task(name='own')\n@timed\ndef f(): ...", "own"),
        ("scaler(2, name='double')\nf = scaler(3, name='triple')", "triple"),
        ("named_scaler(2)\nf = named_scaler(3)", "helpers.times_3"),
        (SCALER + "f = make(2)", "program.scale"),
        ("f = actors.task(lambda: 1)", "program.<lambda>"),
        ("f = actors.task(Mailer.flush)", "helpers.flush"),
        ("@actors.task\ndef f(): ...\n@actors.task\ndef f(): ...", "program.f"),
    ],
)
def test_a_name_that_means_one_function_is_kept_even_on_a_reload(load, source, name):
    program = load(f"from helpers import *\n{source}", helpers=HELPERS)
    assert program.f.name == importlib.reload(program).f.name == name


async def test_jobs_stored_under_the_name_that_a_module_was_reached_by_still_run(
    client, tmp_path, load
):
    write(tmp_path, {"src/billing.py": "import actors\n@actors.task\ndef total(): return 7"})
    try:
        total = load("from src.billing import total").total
    finally:
        del sys.modules["src"], sys.modules["src.billing"]
    assert total.name == "billing.total"
    job = await client.enqueue(actors.task(total.function, name="src.billing.total").bind())
    async with actors.open_worker(client, [total]):
        assert await result(job) == 7


def test_a_partial_is_refused_with_the_way_out(load):
    with pytest.raises(actors.ConfigError, match=r"bind\(\)"):
        load("actors.task(functools.partial(int, base=2))")


SEND = "import actors\n@actors.task\ndef send(): ...\nprint(send.name)\n"
SPAWN = """
if __name__ == "__main__":
    import multiprocessing
    multiprocessing.get_context("spawn").Process(target=int).start()
"""
NAMESPACE = {"shop/mail.py": SEND, "shop/main.py": "import mail"}
PACKAGE = NAMESPACE | {"shop/__init__.py": ""}
SOURCE = {f"src/{name}": source for name, source in PACKAGE.items()}


def as_target(target):
    """Imports it as `actors worker` does."""
    return ["-c", f"from actors.cli.modules import import_target; import_target({target!r})"]


@pytest.mark.parametrize(
    ("files", "folder", "arguments", "name"),
    [
        (NAMESPACE, "", ["shop/mail.py"], "shop.mail"),
        (NAMESPACE, "", ["-m", "shop.mail"], "shop.mail"),
        (NAMESPACE, "", ["shop/main.py"], "shop.mail"),
        (NAMESPACE, "", ["-m", "cProfile", "-o", os.devnull, "shop/mail.py"], "shop.mail"),
        (NAMESPACE, "", as_target("./shop/mail.py"), "shop.mail"),
        (NAMESPACE, "", as_target("ROOT/shop/mail.py"), "shop.mail"),
        (NAMESPACE | {"pyproject.toml": ""}, "", ["ROOT/shop/mail.py"], "shop.mail"),
        ({"shop/mail.py": SEND + SPAWN}, "", ["shop/mail.py"], "shop.mail"),
        ({"shop/mail.py": "import os; os.chdir('/')\n" + SEND}, "", ["shop/mail.py"], "shop.mail"),
        (NAMESPACE, "", ["ROOT/shop/mail.py"], "mail"),
        (NAMESPACE | {"shop/pyproject.toml": ""}, "", ["shop/mail.py"], "mail"),
        (PACKAGE | {"shop/requirements.txt": ""}, "", ["shop/mail.py"], "shop.mail"),
        (PACKAGE | {"shop/manage.py": ""}, "shop", ["main.py"], "mail"),
        (PACKAGE, "shop", ["main.py"], "shop.mail"),
        (PACKAGE, "shop", as_target("mail"), "shop.mail"),
        (PACKAGE | {"other/empty": ""}, "other", as_target("../shop/mail.py"), "shop.mail"),
        (SOURCE, "", ["src/shop/mail.py"], "shop.mail"),
        (SOURCE, "", ["-m", "src.shop.mail"], "shop.mail"),
        (SOURCE, "", as_target("src/shop/mail.py"), "shop.mail"),
        ({"shop/__init__.py": SEND}, "", ["shop/__init__.py"], "shop"),
        ({"shop/__init__.py": SEND}, "", as_target("shop/__init__.py"), "shop"),
        ({"shop/__main__.py": SEND}, "", ["shop"], "shop.__main__"),
        ({"shop/__main__.py": SEND}, "", ["-m", "shop"], "shop.__main__"),
    ],
)
def test_a_file_has_one_name_however_it_is_reached(tmp_path, files, folder, arguments, name):
    write(tmp_path, files)
    command = [sys.executable, *(each.replace("ROOT", str(tmp_path)) for each in arguments)]
    output = subprocess.check_output(command, cwd=tmp_path / folder, text=True)
    assert set(output.split()) == {f"{name}.send"}


@pytest.mark.parametrize(
    "source",
    [
        "import helpers",
        "HANDLERS = {'a': [(make(),)]}",
        "import types\nHANDLERS = types.MappingProxyType({1: types.SimpleNamespace(a=make())})",
        "class Jobs:\n  send = staticmethod(make())",
        "class Box:\n  __slots__ = ('a',)\nbox = Box()\nbox.a = make()",
        "class Box: ...\nbox = Box()\nbox.me, box.a = box, make()",
        "send = functools.cache(make())",
        "send = functools.partial(make(), 1)",
        "send = (lambda task: lambda: task())(make())",
        "NIGHTLY = [actors.Schedule('nightly', '@daily', make().bind())]",
    ],
)
def test_a_task_is_found_wherever_its_module_holds_it(load, source):
    make = "def make():\n  return actors.task(lambda: 1, name='held')\n"
    program = load(make + source, helpers=make + "send = make()")
    assert [task.name for task in tasks_in(program).values()] == ["held"]


def test_the_search_for_tasks_wakes_no_lazy_object(load):
    program = load("""
        class Lazy:
            def __getattribute__(self, name):
                raise RuntimeError("connected")
        settings = Lazy()
        @actors.task
        def send(): ...
    """)
    assert tasks_in(program) == {"send": program.send}


def test_a_file_that_is_imported_under_two_names_is_served_once(tmp_path):
    write(tmp_path, SOURCE | {"src/shop/main.py": "from . import mail\nimport shop.mail"})
    program = (
        "from actors.cli.modules import *;"
        "print(len(set(tasks_in(import_target('src/shop/main.py')[0]).values())))"
    )
    output = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True)
    assert output.split() == ["shop.mail.send", "shop.mail.send", "1"]


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are evaluated at once")
def test_an_annotation_may_name_a_class_that_is_defined_later(load):
    program = load("""
        import dataclasses
        def logged(function):
            return functools.wraps(function)(lambda *args: function(*args))
        async def total(value: Order, children: actors.Children[Order]) -> Order: ...
        @actors.task(finalize=total)
        @logged
        def ship(order: Order) -> Order: ...
        @dataclasses.dataclass
        class Order:
            lines: list[Line]
        @dataclasses.dataclass
        class Line:
            count: int
    """)
    call = program.ship.bind(program.Order([program.Line(2)]))
    assert '{"count":2}' in repr(call)
    assert program.ship.child_type is program.Order
