"""The broker's URL and TLS, and isolation from other Celery applications."""

import contextlib

import celery
import kombu.exceptions
import pytest
import redis

from scenetag import ScenetagError, ServiceUnavailableError, Settings
from scenetag.pipeline.ingest.broker import QUEUE, TAG_TASK, Broker
from tests.support.servers import TlsRedis
from tests.support.tiny_fleet import create_photos


@pytest.fixture(scope="module")
def tls_broker():
    with contextlib.closing(TlsRedis()) as server:
        yield server


def send_message(broker):
    # Not through kombu's process-wide pool, whose key omits the TLS options.
    with broker.app.connection_for_write() as connection:
        broker.app.send_task(TAG_TASK, args=["/photos/", []], connection=connection)


def build_foreign_environment(url):
    names = ("CELERY_BROKER_URL", "CELERY_BROKER_READ_URL", "CELERY_BROKER_WRITE_URL", "BROKER_URL")
    modules = ("CELERY_CONFIG_MODULE", "CELERY_LOADER", "DJANGO_SETTINGS_MODULE", "APP")
    return dict.fromkeys(names, url) | dict.fromkeys(modules, "missing.module") | {"CELERY_RESULT_BACKEND": "django-db"}


@pytest.mark.parametrize(
    ("database_number", "suffix"),
    [
        (1, "/1?ssl_ca_certs={certificate}"),
        (2, "/2?ssl_ca_certs={certificate}&ssl_cert_reqs=CERT_REQUIRED"),
        (3, "?ssl_ca_certs={certificate}&ssl_cert_reqs=required&db=3&socket_timeout=7.5&health_check_interval=9"),
        (4, "?ssl_cert_reqs=CERT_NONE&virtual_host=4"),
        (5, "/5?ssl_cert_reqs=none"),
    ],
)
def test_celery_and_redis_options_select_the_same_queue(tls_broker, database_number, suffix):
    broker = Broker(Settings(broker_url=tls_broker.url + suffix.format(certificate=tls_broker.certificate)))
    send_message(broker)
    client = redis.Redis.from_url(f"{tls_broker.url}/{database_number}", ssl_ca_certs=str(tls_broker.certificate))
    assert broker.count_queued_messages() == client.llen(QUEUE) == 1


@pytest.mark.parametrize(("host", "query"), [("localhost", ""), ("127.0.0.1", "?ssl_ca_certs={certificate}")])
def test_untrusted_or_mismatched_certificate_is_rejected_by_both_clients(tls_broker, host, query):
    url = tls_broker.url.replace("localhost", host) + query.format(certificate=tls_broker.certificate)
    broker = Broker(Settings(broker_url=url))
    with pytest.raises(ServiceUnavailableError, match=r"certificate verify failed.*ssl_ca_certs"):
        broker.count_queued_messages()
    with pytest.raises(kombu.exceptions.OperationalError, match="certificate verify failed"):
        send_message(broker)


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("redis://:pa@s3cret/word@127.0.0.1:1/0", "percent-encoded"),
        ("redis://:s3cret@127.0.0.1:1/0?colour=red", "unsupported option 'colour'"),
        ("redis://:s3cret@127.0.0.1:1/0?socket_timeout=soon", "socket_timeout"),
        ("redis://:s3cret@127.0.0.1:1/0?ssl_cert_reqs=required", "must begin rediss://"),
        ("rediss://:s3cret@127.0.0.1:1/0?ssl_cert_reqs=requierd", "required, optional or none"),
        ("rediss://:s3cret@127.0.0.1:1/0?ssl_ca_certs=missing.pem", "missing.pem"),
    ],
)
def test_invalid_url_is_explained_without_its_password(url, message):
    with pytest.raises(ScenetagError, match=message) as raised:
        Broker(Settings(broker_url=url))
    assert "s3cret" not in str(raised.value)


def test_worker_uses_tls_and_ignores_another_applications_settings(fleet, broker, tls_broker, monkeypatch):
    for name, value in build_foreign_environment(broker.url).items():
        monkeypatch.setenv(name, value)
    query = f"ssl_ca_certs={tls_broker.certificate}&ssl_cert_reqs=CERT_REQUIRED&db=6&socket_timeout=9"
    fleet.environment["SCENETAG_BROKER_URL"] = f"{tls_broker.url}?{query}"
    current_app = celery._state._tls.current_app
    fleet.enqueue_files(create_photos(3))
    assert celery._state._tls.current_app is current_app
    worker = fleet.start("worker")
    fleet.assert_finishes(3)
    assert redis.Redis.from_url(broker.url).keys() == []
    assert "c/d" not in worker.log.read_text()
