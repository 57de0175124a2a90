"""The deployment files' commands and settings, run as plain processes with only addresses and paths replaced."""

import contextlib
import json
import os
import re
import subprocess
import sys
import tomllib
import urllib.request
import uuid
from pathlib import Path

import boto3
import psutil
import psycopg2
import pytest
import yaml
from botocore.exceptions import ClientError
from sqlalchemy import make_url, text

from scenetag.pipeline.db.connections import SCHEMA_REVISION, open_database
from scenetag.pipeline.db.embedded.installation import ensure_bin_directory
from scenetag.pipeline.db.privileges import update_privileges
from scenetag.pipeline.errors import ScenetagError
from scenetag.pipeline.ingest.schedule import get_next_run_time
from scenetag.pipeline.ledger.queries import run_sql
from scenetag.pipeline.ledger.source_registry import register_source
from scenetag.pipeline.ledger.worker_registry import record_heartbeat
from scenetag.pipeline.settings import PREFIX, Settings
from scenetag.pipeline.sources import open_source
from scenetag.pipeline.sources.base import SkippedEntries
from scenetag.workers.models.builtin import BUILTIN_MODEL_NAMES
from tests.support.commands import Commands
from tests.support.released_rows import populate_database
from tests.support.samples import read_sample, upload_files, write_files
from tests.support.servers import PROGRAMS, Server, find_free_port, wait_until

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
PATH = os.pathsep.join(map(str, [PROGRAMS / "bin", ensure_bin_directory(Settings()), os.environ["PATH"]]))


def load_compose_services(**variables):
    command = ["docker-compose", "--env-file", os.devnull, "--profile", "gpu", "config", "--format", "json"]
    result = subprocess.run(command, cwd=ROOT, env={"PATH": PATH, **variables}, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(result.stdout)["services"]


def get_arguments(command):
    assert command[0] == "scenetag"
    return command[1:]


def assert_known_settings(names):
    assert {name.removeprefix(PREFIX).lower() for name in names if name.startswith(PREFIX)} <= {*Settings.model_fields}


def is_healthy(service, container_port, port):
    kind, *command = (part.replace(str(container_port), str(port)) for part in service["healthcheck"]["test"])
    assert kind == "CMD"
    return subprocess.run(command, env={"PATH": PATH}, capture_output=True).returncode == 0


class Container(Server):
    """A service on loopback. `container_port` is the port that it has in its container."""

    def __init__(self, service):
        self.service = service
        super().__init__()

    def launch_process(self):
        return self.spawn_process(*self.build_command(), env={"PATH": PATH, **self.service.get("environment", {})})

    def check_connection(self):
        assert is_healthy(self.service, self.container_port, self.port)


class RedisContainer(Container):
    container_port = 6379

    def build_command(self):
        return [*self.service["command"], "--bind", "127.0.0.1", "--port", self.port]


class StoreContainer(Container):
    container_port = 8333

    def build_command(self):
        replacements = {"0.0.0.0": "127.0.0.1", "/data": self.directory, str(self.container_port): self.port}
        flags = [
            re.sub("|".join(replacements), lambda match: str(replacements[match[0]]), flag)
            for flag in self.service["command"]
        ]
        if (
            b"s3.port.lance"
            not in subprocess.run(["weed", "server", "-h"], env={"PATH": PATH}, capture_output=True).stderr
        ):
            flags.remove("-s3.port.lance=0")  # conda-forge's SeaweedFS may be older than the image.
        internal_port_flags = [f"{part}.port{kind}" for part in ("master", "volume", "filer") for kind in ("", ".grpc")]
        free_ports = (port for port in {find_free_port() for _ in range(20)} if port != self.port)
        return ["weed", *flags, *(f"-{name}={next(free_ports)}" for name in [*internal_port_flags, "s3.port.grpc"])]

    def close(self):
        sockets = {socket.laddr for socket in psutil.Process(self.process.pid).net_connections("unix")}
        super().close()
        for path in filter(None, sockets):
            Path(path).unlink(missing_ok=True)


def test_compose_publishes_on_loopback_only_and_keeps_the_gpu_worker_apart():
    services = load_compose_services()
    published = {
        name: [port["host_ip"] for port in service["ports"]] for name, service in services.items() if "ports" in service
    }
    assert published == {"postgres": ["127.0.0.1"], "seaweedfs": ["127.0.0.1"]}
    assert "-master.telemetry=false" in services["seaweedfs"]["command"]
    gpu, cpu = services["worker-gpu"], services["worker"]
    assert (gpu["profiles"], gpu["command"], gpu["healthcheck"]) == (["gpu"], cpu["command"], cpu["healthcheck"])
    assert gpu["environment"] == {**cpu["environment"], "SCENETAG_DEVICE": "cuda"}
    assert_known_settings(gpu["environment"])
    assert get_next_run_time(services["scheduler"]["command"][-1]).minute == 0


def test_the_compose_stack_tags_a_photo_that_is_uploaded_later(postgres, tmp_path):
    services = load_compose_services(BACKFILL_CRON="*/2 * * * * *", POSTGRES_PASSWORD="p@ss/w:rd#")
    user, password = (services["postgres"]["environment"][f"POSTGRES_{name}"] for name in ("USER", "PASSWORD"))
    # As the Postgres image does with those two.
    with contextlib.closing(psycopg2.connect(postgres.create_database(user))) as connection, connection:
        connection.cursor().execute(f"CREATE ROLE {user} SUPERUSER LOGIN PASSWORD %s", [password])
    assert is_healthy(services["postgres"], 5432, postgres.port)
    with contextlib.ExitStack() as stack:
        redis = stack.enter_context(contextlib.closing(RedisContainer(services["redis"])))
        store = stack.enter_context(contextlib.closing(StoreContainer(services["seaweedfs"])))
        sockets = psutil.Process(store.process.pid).net_connections()
        assert {socket.laddr.ip for socket in sockets if socket.status == "LISTEN"} == {"127.0.0.1"}
        ports = {"postgres:5432": postgres.port, "redis:6379": redis.port, "seaweedfs:8333": store.port}

        def prepare_container(name):
            environment = {
                variable: re.sub("|".join(ports), lambda address: f"127.0.0.1:{ports[address[0]]}", value)
                for variable, value in services[name]["environment"].items()
            }
            (tmp_path / name).mkdir()
            commands = Commands(tmp_path / name, TMPDIR=tmp_path / name, **environment)
            return stack.enter_context(contextlib.closing(commands)), get_arguments(services[name]["command"])

        (migrate, migrate_arguments), (worker, worker_arguments), (scheduler, scheduler_arguments) = map(
            prepare_container, ("migrate", "worker", "scheduler")
        )
        migrate(*migrate_arguments)
        running = [worker.start(*worker_arguments), scheduler.start(*scheduler_arguments)]

        keys = [scheduler.environment[f"AWS_{name}"] for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY")]
        endpoint = scheduler.environment["AWS_ENDPOINT_URL"]
        client = boto3.Session(*keys).client("s3", endpoint_url=endpoint)
        client.create_bucket(Bucket="photos")
        with pytest.raises(urllib.error.HTTPError, match="403"):
            urllib.request.urlopen(f"{endpoint}/photos")
        assert scheduler.json("enqueue", "s3://photos", "--models", "scenes")["pending"] == 0
        client.put_object(Bucket="photos", Key="a b/temple.jpg", Body=read_sample("temple.jpg"))

        with open_database(Settings(database_url=postgres.url(user))) as database:
            rows = wait_until(lambda: run_sql(database, "SELECT uri, tag FROM tags")[1])
        assert {"uri": "s3://photos/a b/temple.jpg", "tag": "temple"} in rows
        worker(*get_arguments(services["worker"]["healthcheck"]["test"][1:]))
        for process in running:
            process.terminate()
        assert [process.wait() for process in running] == [0, 0]


def test_the_kubernetes_pods_migrate_answer_their_probes_and_enqueue(database_url, broker, tmp_path):
    directory = DEPLOY / "kubernetes"
    files = yaml.safe_load((directory / "kustomization.yaml").read_text())["resources"]
    assert {*files, "kustomization.yaml"} == {path.name for path in directory.iterdir()}
    manifests = [yaml.safe_load((directory / name).read_text()) for name in files]
    kinds = {manifest["kind"]: manifest for manifest in manifests}
    secret = {"SCENETAG_DATABASE_URL": database_url, "SCENETAG_BROKER_URL": broker.url}
    sources = {"configMapRef": {kinds["ConfigMap"]["metadata"]["name"]: kinds["ConfigMap"]["data"]}}
    sources["secretRef"] = {"scenetag": secret}
    metrics_port = find_free_port()

    def prepare_pod(owner):
        spec = owner["spec"]["template"]["spec"]
        assert spec["securityContext"]["runAsNonRoot"]
        (container,) = spec["containers"]
        environment = {}
        for reference in container["envFrom"]:
            ((kind, target),) = reference.items()
            environment |= sources[kind][target["name"]]
        environment |= {variable["name"]: variable["value"] for variable in container.get("env", [])}
        assert_known_settings(environment)
        assert all(str(port["containerPort"]) in environment.values() for port in container.get("ports", []))
        environment |= {"SCENETAG_METRICS_HOST": "127.0.0.1", "SCENETAG_METRICS_PORT": metrics_port}
        return container, Commands(tmp_path, TMPDIR=tmp_path, **environment)

    job, commands = prepare_pod(kinds["Job"])
    commands(*get_arguments(job["command"]))

    deployment, commands = prepare_pod(kinds["Deployment"])
    assert deployment["resources"]["limits"]["nvidia.com/gpu"] == 1
    assert deployment["startupProbe"]["exec"] == deployment["livenessProbe"]["exec"]
    probe = get_arguments(deployment["livenessProbe"]["exec"]["command"])
    with contextlib.closing(commands):
        commands(*probe, status=1)
        worker = commands.start(*get_arguments(deployment["command"]))
        wait_until(lambda: "is ready" in worker.log.read_text() or worker.poll() is not None)
        commands(*probe)
        assert b"scenetag_" in urllib.request.urlopen(f"http://127.0.0.1:{metrics_port}/metrics").read()
        assert json.loads(worker.log.read_text().splitlines()[0])

    get_next_run_time(kinds["CronJob"]["spec"]["schedule"])
    backfill, commands = prepare_pod(kinds["CronJob"]["spec"]["jobTemplate"])
    with open_database(Settings(database_url=database_url)) as database:
        register_source(
            database,
            open_source(f"{write_files(tmp_path / 'photos', {'a.jpg': b'a'})}/"),
            None,
            default_models=BUILTIN_MODEL_NAMES,
            queued=True,
        )
        commands(*get_arguments(backfill["command"]))
        assert run_sql(database, "SELECT queued_at > now() - interval '1 hour' AS sent FROM ledger.files")[1] == [
            {"sent": True}
        ]


def test_image_runs_as_non_root_and_copies_only_the_wheel_sources():
    dockerfile = (DEPLOY / "Dockerfile").read_text()
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    packages = project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    symlink_targets = [path.resolve().name for path in (ROOT / "scenetag").iterdir() if path.is_symlink()]
    expected = {"pyproject.toml", project["project"]["readme"], *packages, *symlink_targets}
    copied = {name for line in re.findall(r"^COPY ([^-].*)", dockerfile, re.M) for name in line.split()[:-1]}
    patterns = (ROOT / ".dockerignore").read_text().splitlines()
    assert "*" in patterns
    assert copied == expected == {pattern[1:] for pattern in patterns if pattern.startswith("!")}
    # Kubernetes can only check a number against runAsNonRoot.
    assert re.search(r"^USER [1-9]\d*:", dockerfile.rpartition("\nFROM ")[2], re.M)


def test_the_crontab_line_works_in_crons_bare_environment(database, database_url, broker, tmp_path):
    *schedule, command = (DEPLOY / "crontab").read_text().splitlines()[-1].split(maxsplit=5)
    get_next_run_time(" ".join(schedule))
    (tmp_path / ".venv").symlink_to(sys.prefix)
    (tmp_path / ".env").write_text(f"SCENETAG_DATABASE_URL={database_url}\nSCENETAG_BROKER_URL={broker.url}\n")
    register_source(
        database,
        open_source(f"{write_files(tmp_path / 'photos', {'a.jpg': b'a'})}/"),
        None,
        default_models=BUILTIN_MODEL_NAMES,
        queued=False,
    )
    record_heartbeat(database, "1@host", alive_seconds=3600)
    bare = {name: value for name, value in os.environ.items() if name.startswith("PYTHON")}
    result = subprocess.run(
        ["/bin/sh", "-c", command.replace("/opt/scenetag", str(tmp_path))],
        env={**bare, "PATH": "/usr/bin:/bin", "HOME": str(tmp_path)},
        capture_output=True,
    )
    assert (result.returncode, result.stdout, result.stderr) == (0, b"", b"")
    assert run_sql(database, "SELECT status FROM photos")[1] == [{"status": "pending"}]


def test_the_s3_policy_lets_a_bucket_be_listed_and_read_and_nothing_else(s3, bucket, monkeypatch):
    upload_files(s3, bucket, {"2026/a.jpg": b"a"})
    s3.client().create_bucket(Bucket=f"{bucket}-other")
    policy = (DEPLOY / "read-only-s3-policy.json").read_text().replace("YOUR-BUCKET", bucket)
    keys = boto3.client("sts", endpoint_url=s3.url, region_name="us-east-1").assume_role(
        RoleArn="arn:minio:iam:::role/any", RoleSessionName="reader", Policy=policy
    )["Credentials"]
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", keys["AccessKeyId"])
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", keys["SecretAccessKey"])
    monkeypatch.setenv("AWS_SESSION_TOKEN", keys["SessionToken"])
    source = open_source(f"s3://{bucket}/2026/", s3.url)
    source.check()
    assert [source.read(entry.uri)[0] for entry in source.list_entries(SkippedEntries())] == [b"a"]
    client = boto3.Session().client("s3", endpoint_url=s3.url)
    for forbidden in (
        lambda: client.put_object(Bucket=bucket, Key="2026/a.jpg", Body=b"b"),
        lambda: client.delete_object(Bucket=bucket, Key="2026/a.jpg"),
        lambda: client.list_objects_v2(Bucket=f"{bucket}-other"),
    ):
        with pytest.raises(ClientError, match="AccessDenied"):
            forbidden()


LIST_FUNCTIONS_SQL = """
    SELECT proname, (proargtypes::regtype[]::text[])[0 : pronargs - pronargdefaults - 1] FROM pg_proc p
    WHERE pronamespace = 'public'::regnamespace
      AND NOT EXISTS (SELECT FROM pg_depend WHERE objid = p.oid AND deptype = 'e')"""
EXAMPLE_OF_TYPE = {"text": "'s3://b/copy.jpg'", "integer": "5"}


def test_the_sql_role_may_use_every_view_and_function_also_later_ones_and_may_change_nothing(database_url):
    name = f"reader_{uuid.uuid4().hex}"
    populate_database(Settings(database_url=database_url), SCHEMA_REVISION)
    with open_database(Settings(database_url=database_url)) as database:
        for _ in range(2):
            run_sql(database, (DEPLOY / "read-only-role.sql").read_text())
        run_sql(database, f"CREATE ROLE {name} LOGIN PASSWORD 'secret' IN ROLE scenetag_reader")
        with database.open_transaction() as connection:  # As a later migration does.
            connection.execute(text("CREATE TABLE ledger.later AS SELECT 1 AS one"))
            connection.execute(text("CREATE VIEW later AS TABLE ledger.later"))
            update_privileges(connection)
    url = make_url(database_url).set(username=name, password="secret").render_as_string(hide_password=False)
    with open_database(Settings(database_url=url)) as reader:
        with reader.open_transaction() as connection:
            views = connection.scalars(text("SELECT viewname FROM pg_views WHERE schemaname = 'public'")).all()
            calls = [
                f"{function}({', '.join(EXAMPLE_OF_TYPE[kind] for kind in types)})"
                for function, types in connection.execute(text(LIST_FUNCTIONS_SQL))
            ]
        assert {"photos", "later"} <= {*views} and calls
        assert [relation for relation in views + calls if not run_sql(reader, f"SELECT * FROM {relation}")[1]] == []
        for change in (
            "DELETE FROM ledger.files",
            "UPDATE later SET one = 2",
            "TRUNCATE ledger.tags",
            "CREATE TABLE mine ()",
            "DROP VIEW tags",
        ):
            with pytest.raises(ScenetagError, match=r"permission denied|must be owner"):
                run_sql(reader, change)
