"""A throwaway PostgreSQL cluster, and a PgBouncer to put in front of it. Loopback only."""

import itertools
import os
import pwd
import re
import secrets
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Self
from urllib.parse import urlsplit

import psycopg

HOST = "127.0.0.1"
USER = "actors"


def find_binaries() -> Path | None:
    """The newest directory that holds the server's programs, if there is one."""
    candidates = [Path(entry) for entry in os.get_exec_path()]
    if pg_config := shutil.which("pg_config"):
        found = subprocess.run([pg_config, "--bindir"], capture_output=True, text=True, check=False)
        if found.returncode == 0:
            candidates.append(Path(found.stdout.strip()))
    candidates += Path("/usr/lib/postgresql").glob("*/bin")
    complete = [
        (directory / "postgres").resolve().parent  # links may cover only some of the programs
        for directory in candidates
        if all(os.access(directory / name, os.X_OK) for name in ("initdb", "pg_ctl", "postgres"))
    ]
    return max(complete, key=_version, default=None)


def find_pgbouncer() -> Path | None:
    # Debian installs it in sbin, which is not on an ordinary user's PATH.
    found = shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin:/usr/local/sbin")
    return Path(found) if found else None


def with_port(url: str, port: int) -> str:
    """The same database and credentials, reached through another loopback port."""
    parts = urlsplit(url)
    credentials, at, _ = parts.netloc.rpartition("@")
    return parts._replace(netloc=f"{credentials}{at}{HOST}:{port}").geturl()


class Cluster:
    """A running server for the length of a `with` block. `settings` go in postgresql.conf."""

    def __init__(
        self, settings: dict[str, object] | None = None, authentication: str = "scram-sha-256"
    ) -> None:
        binaries = find_binaries()
        if binaries is None:
            raise RuntimeError("PostgreSQL is not installed: no initdb, pg_ctl and postgres found")
        self._binaries = binaries
        self._settings = settings or {}
        self._authentication = authentication
        self._numbers = itertools.count(1)
        self.password = secrets.token_hex(8)
        self.port = free_port()
        self.url = self._url_of("postgres")

    def __enter__(self) -> Self:
        self._home = _make_home("actors-postgres-")
        self._data = self._home / "data"
        try:
            self._initialize()
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exc_info: object) -> None:
        try:
            self.stop("immediate")
        finally:
            shutil.rmtree(self._home, ignore_errors=True)

    @property
    def socket_directory(self) -> Path:
        return self._home

    @property
    def pid(self) -> int:
        """The postmaster's process id."""
        return int((self._data / "postmaster.pid").read_text().split()[0])

    def start(self) -> None:
        """Return once the server accepts connections, on the same port as before."""
        if not self._running():
            self._run("pg_ctl", "start", "--wait", "-D", self._data, "-l", self._home / "log")

    def stop(self, mode: str = "fast") -> None:
        """Stop in one of pg_ctl's modes; "immediate" is a crash."""
        if self._running():
            self._run("pg_ctl", "stop", "--wait", "-D", self._data, "-m", mode)

    def restart(self) -> None:
        self.stop()
        self.start()

    def serve_tls(self, key_and_certificate: bytes) -> None:
        pem, owner = self._data / "server.pem", self._data.stat()
        pem.touch(0o600)
        pem.write_bytes(key_and_certificate)
        os.chown(pem, owner.st_uid, owner.st_gid)
        with (self._data / "postgresql.conf").open("a") as config:
            config.write(f"ssl = on\nssl_cert_file = '{pem}'\nssl_key_file = '{pem}'\n")
        self.restart()

    def create_database(self) -> str:
        """The URL of a new, empty database."""
        name = f"db_{next(self._numbers)}"
        self._execute(f"CREATE DATABASE {name}")
        return self._url_of(name)

    def drop_database(self, url: str) -> None:
        self._execute(f"DROP DATABASE IF EXISTS {urlsplit(url).path[1:]} WITH (FORCE)")

    def _execute(self, statement: str) -> None:
        with psycopg.connect(self.url, autocommit=True) as connection:
            connection.execute(statement)

    def _initialize(self) -> None:
        password_file = self._home / "password"
        password_file.write_text(self.password)
        password_file.chmod(0o644)  # the server's user may not be ours; the directory is private
        self._run(
            "initdb",
            f"--pgdata={self._data}",
            f"--username={USER}",
            f"--pwfile={password_file}",
            f"--auth={self._authentication}",
            "--encoding=UTF8",
            "--locale=C",
            "--no-sync",
        )
        settings = {
            "listen_addresses": HOST,
            "port": self.port,
            "unix_socket_directories": self.socket_directory,
            "max_connections": 300,
            **self._settings,
        }
        with (self._data / "postgresql.conf").open("a") as config:
            config.writelines(f"{name} = '{value}'\n" for name, value in settings.items())

    def _running(self) -> bool:
        return (self._data / "postmaster.pid").exists()

    def _url_of(self, database: str) -> str:
        return f"postgresql://{USER}:{self.password}@{HOST}:{self.port}/{database}"

    def _run(self, program: str, *arguments: object) -> None:
        # A developer's own PG* variables must not steer these programs to another server.
        environment = {name: value for name, value in os.environ.items() if name[:2] != "PG"}
        done = subprocess.run(
            [self._binaries / program, *map(str, arguments)],
            env=environment | {"PGPASSWORD": self.password},
            cwd=self._home,
            capture_output=True,
            text=True,
            check=False,
            **_unprivileged(),
        )
        if done.returncode:
            raise RuntimeError(f"{program} failed:\n{done.stderr}{_log_tail(self._home)}")


class Standby(Cluster):
    """A copy that follows a running cluster, by asynchronous replication."""

    def __init__(self, primary: Cluster) -> None:
        super().__init__()
        self.password, self._primary_port = primary.password, primary.port
        self.url = self._url_of("postgres")

    def fall_behind(self) -> None:
        """Receive nothing more."""
        self._execute("ALTER SYSTEM SET primary_conninfo = ''")
        self._execute("SELECT pg_reload_conf()")

    def promote(self) -> None:
        self._run("pg_ctl", "promote", "--wait", "-D", self._data)

    def take_over(self) -> None:
        """Be promoted and move to the address of the primary, which has stopped."""
        self.promote()
        self.stop()
        self.port = self._primary_port
        self.url = self._url_of("postgres")
        with (self._data / "postgresql.conf").open("a") as config:
            config.write(f"port = {self.port}\n")
        self.start()

    def _initialize(self) -> None:
        source = f"host={HOST} port={self._primary_port} user={USER}"
        self._run("pg_basebackup", "-d", source, "-D", self._data, "-R", "--no-sync", "-c", "fast")
        with (self._data / "postgresql.conf").open("a") as config:
            config.write(f"port = {self.port}\nunix_socket_directories = '{self._home}'\n")


class Bouncer:
    """PgBouncer in transaction mode, serving every database of a cluster."""

    def __init__(self, cluster: Cluster) -> None:
        program = find_pgbouncer()
        if program is None:
            raise RuntimeError("PgBouncer is not installed")
        self._program = program
        self._cluster = cluster
        self.port = free_port()

    def __enter__(self) -> Self:
        self._home = _make_home("actors-pgbouncer-")
        files = {
            "users": f'"{USER}" "{self._cluster.password}"\n',
            "pgbouncer.ini": (
                f"[databases]\n* = host={HOST} port={self._cluster.port}\n"
                f"[pgbouncer]\nlisten_addr = {HOST}\nlisten_port = {self.port}\n"
                "unix_socket_dir =\nauth_type = scram-sha-256\nauth_file = users\n"
                "pool_mode = transaction\nmax_client_conn = 300\n"
                # By default the last server connection is reused, which hides session state bugs.
                "server_round_robin = 1\n"
            ),
        }
        for name, text in files.items():
            (self._home / name).write_text(text)
            (self._home / name).chmod(0o644)
        with (self._home / "log").open("w") as log:
            self._process = subprocess.Popen(
                [self._program, "pgbouncer.ini"],
                cwd=self._home,
                stdout=log,
                stderr=log,
                **_unprivileged(),
            )
        try:
            self._wait_listening()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._process.kill()  # on SIGTERM, newer versions wait for their clients to leave
        self._process.wait()
        shutil.rmtree(self._home, ignore_errors=True)

    def url_for(self, database_url: str) -> str:
        return with_port(database_url, self.port)

    def _wait_listening(self) -> None:
        deadline = time.monotonic() + 30
        while self._process.poll() is None and time.monotonic() < deadline:
            with socket.socket() as probe:
                if probe.connect_ex((HOST, self.port)) == 0:
                    return
            time.sleep(0.01)
        raise RuntimeError(f"PgBouncer did not start:\n{_log_tail(self._home)}")


def _version(directory: Path) -> list[int]:
    command = [directory / "postgres", "--version"]
    text = subprocess.run(command, capture_output=True, text=True, check=False).stdout
    return [int(number) for number in re.findall(r"\d+", text)[:2]]


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        return probe.getsockname()[1]


def _unprivileged() -> dict:
    """Arguments for `subprocess` that drop root, which both servers refuse to run as."""
    if os.geteuid() != 0:
        return {}
    nobody = pwd.getpwnam("nobody")
    return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}


def _make_home(prefix: str) -> Path:
    # Under root, TMPDIR may be somewhere that the unprivileged user cannot reach.
    owner = _unprivileged()
    home = Path(tempfile.mkdtemp(prefix=prefix, dir="/tmp" if owner else None))
    if owner:
        os.chown(home, owner["user"], owner["group"])
    return home


def _log_tail(home: Path) -> str:
    log = home / "log"
    return log.read_text(errors="replace")[-2000:] if log.exists() else ""
