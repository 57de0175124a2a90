import pytest

from scenetag import Library, ScenetagError, Settings


@pytest.mark.parametrize(
    "name",
    ["SCENETAG_DATABSE_URL", "SCENETAG_DB_URL", "SCENETAG_DATABASE", "scenetag_databse_url", "SCENTAG_DATABASE_URL"],
)
@pytest.mark.parametrize("create", [Library, Settings])
def test_misspelt_setting_is_named_with_the_nearest_one(monkeypatch, name, create):
    monkeypatch.setenv(name, "postgresql://me:secret@127.0.0.1/photos")
    with pytest.raises(ScenetagError, match=f"{name} is not a setting. The nearest is SCENETAG_DATABASE_URL") as raised:
        create()
    assert "secret" not in str(raised.value)


def test_misspelt_setting_stops_a_command_before_it_creates_a_database(embedded):
    assert "SCENETAG_DATABASE_URL" in embedded.run_expecting_error("run", ".", SCENETAG_DATABSE_URL="postgresql:///a")
    assert not (embedded.directory / "home").exists()


@pytest.mark.parametrize("service", ["SCENETAG", "SCENETAG_REDIS", "SCENETAG_METRICS", "SCENETAG_DATABASE"])
def test_kubernetes_service_variables_are_ignored(monkeypatch, service):
    expected, address = Settings(), "tcp://127.0.0.1:9400"
    variables = {"SERVICE_HOST": "127.0.0.1", "SERVICE_PORT": "9400", "SERVICE_PORT_HTTP_ALT": "9400", "PORT": address}
    variables |= {"PORT_9400_TCP": address, "PORT_9400_TCP_PROTO": "tcp", "PORT_9400_TCP_ADDR": "127.0.0.1"}
    for suffix, value in variables.items():
        monkeypatch.setenv(f"{service}_{suffix}", value)
    assert Settings().model_dump() == expected.model_dump()
