"""Real servers on loopback, from the programs that `make setup` installs."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from urllib.parse import quote

import boto3
import psycopg2
import redis

from scenetag.pipeline.db.embedded.installation import ensure_bin_directory
from scenetag.pipeline.db.embedded.programs import start_program
from scenetag.pipeline.settings import Settings

PROGRAMS = Path(sys.prefix) / "servers"
ACCESS_KEY, SECRET_KEY, DATABASE_PASSWORD = "test-access", "test-secret-key", "test-db-password"


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(condition, timeout_seconds=240):
    """Returns the first truthy result of `condition`. The timeout detects hangs and is not a performance check."""
    deadline = time.monotonic() + timeout_seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
    return value


class Server:
    stop_signal = signal.SIGKILL

    def __init__(self):
        self.port = find_free_port()
        self.directory = Path(tempfile.mkdtemp(prefix="scenetag-test-"))
        self.initialize_data()
        self.start()

    def initialize_data(self):
        pass

    def spawn_process(self, *command, **options):
        with (self.directory / "log").open("ab") as log:
            return subprocess.Popen(
                [str(part) for part in command], stdout=log, stderr=log, cwd=self.directory, **options
            )

    def start(self):
        self.process = self.launch_process()

        def is_ready():
            assert self.process.poll() is None, (self.directory / "log").read_text()
            try:
                self.check_connection()
            except Exception:
                return False
            return True

        wait_until(is_ready)

    def stop(self):
        self.process.send_signal(self.stop_signal)
        self.process.wait()

    def close(self):
        self.stop()
        shutil.rmtree(self.directory)


class Redis(Server):
    @property
    def url(self):
        return f"redis://127.0.0.1:{self.port}/0"

    def launch_process(self):
        return self.spawn_process(
            PROGRAMS / "bin/redis-server", "--bind", "127.0.0.1", "--port", self.port, "--save", ""
        )

    def check_connection(self):
        redis.Redis.from_url(self.url).ping()


class TlsRedis(Redis):
    """Accepts only TLS. Its self-signed `certificate` is valid for `localhost`, and not for 127.0.0.1."""

    password = "a;b@c/d"

    @property
    def certificate(self):
        return self.directory / "certificate.pem"

    @property
    def url(self):
        return f"rediss://:{quote(self.password, safe=';')}@localhost:{self.port}"

    def initialize_data(self):
        key = "-newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -noenc -keyout key.pem"
        subject = "-subj /CN=localhost -addext subjectAltName=DNS:localhost"
        arguments = f"req -x509 {key} {subject} -out certificate.pem".split()
        assert self.spawn_process(PROGRAMS / "bin/openssl", *arguments).wait() == 0

    def launch_process(self):
        tls = f"--tls-port {self.port} --tls-cert-file certificate.pem --tls-key-file key.pem --tls-auth-clients no"
        options = ["--bind", "127.0.0.1", "--port", 0, "--save", "", "--requirepass", self.password, *tls.split()]
        return self.spawn_process(PROGRAMS / "bin/redis-server", *options)

    def check_connection(self):
        redis.Redis.from_url(self.url, ssl_ca_certs=str(self.certificate)).ping()


class S3(Server):
    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def client(self):
        return boto3.client("s3", endpoint_url=self.url)

    def launch_process(self):
        environment = {
            "HOME": str(self.directory),
            "MINIO_ROOT_USER": ACCESS_KEY,
            "MINIO_ROOT_PASSWORD": SECRET_KEY,
            **dict.fromkeys(["MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"], "off"),
        }
        command = [PROGRAMS / "bin/minio", "server", "data", "--address", f"127.0.0.1:{self.port}"]
        return self.spawn_process(*command, env=environment)

    def check_connection(self):
        socket.create_connection(("127.0.0.1", self.port)).close()
        self.client().list_buckets()


class Postgres(Server):
    """On TCP and behind a password, as a user's own server would be."""

    stop_signal = signal.SIGQUIT

    def url(self, database="postgres"):
        return f"postgresql://tester:{DATABASE_PASSWORD}@127.0.0.1:{self.port}/{database}"

    def start_program(self, name, *options):
        program, log_file = ensure_bin_directory(Settings()) / name, self.directory / "log"
        with open(os.devnull) as unused_lock:
            return start_program(
                program, self.directory / "data", *options, log_file=log_file, lock_descriptor=unused_lock.fileno()
            )

    def initialize_data(self):
        password = self.directory / "password"
        password.write_text(DATABASE_PASSWORD)
        password.chmod(0o644)
        initdb = self.start_program(
            "initdb", "-U", "tester", f"--pwfile={password}", "-A", "scram-sha-256", "-E", "UTF8", "-N"
        )
        assert initdb.wait() == 0, (self.directory / "log").read_text()

    def launch_process(self):
        return self.start_program("postgres", "-h", "127.0.0.1", "-p", str(self.port), "-k", "", "-F")

    def check_connection(self):
        psycopg2.connect(self.url()).close()

    def create_database(self, name):
        connection = psycopg2.connect(self.url())
        connection.autocommit = True
        connection.cursor().execute(f"CREATE DATABASE {name}")
        connection.close()
        return self.url(name)
