import os
import subprocess
import sys

import pytest

from scenetag.pipeline.env_file import load_env_file
from scenetag.pipeline.errors import ScenetagError


@pytest.fixture
def load_variables(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {"AWS_REGION": "set-already"})

    def load_variables(content):
        (tmp_path / ".env").write_bytes(content)
        load_env_file(tmp_path / ".env")
        return {name: value for name, value in os.environ.items() if name != "PYTEST_CURRENT_TEST"}

    return load_variables


def test_a_file_from_a_windows_editor_works_and_the_environment_wins(load_variables):
    lines = ["\ufeffSCENETAG_HOME = my photos ", "# AWS_PROFILE=x", "export AWS_SECRET_ACCESS_KEY='a${b} #c'"]
    lines += ["AWS_REGION=other", "AWS_PROFILE=", "LD_PRELOAD=x", "another program's line"]
    assert load_variables("\r\n".join(lines).encode()) == {
        "SCENETAG_HOME": "my photos",
        "AWS_SECRET_ACCESS_KEY": "a${b} #c",
        "AWS_REGION": "set-already",
    }


@pytest.mark.parametrize(
    "line",
    [b"set SCENETAG_HOME=secret", b"$env:AWS_PROFILE='secret'", b"HF_TOKEN: secret", b'HF_TOKEN="secret', b"A=\xe9"],
)
def test_a_faulty_line_is_named_but_not_quoted(load_variables, line):
    with pytest.raises(ScenetagError, match="line 3") as refusal:
        load_variables(b"A=1\n\n" + line + b"\n")
    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize("opening_line", [b'OTHER="secret', b"OTHER='secret", b'HF_TOKEN="secret'])
def test_unclosed_quote_that_includes_a_setting_is_named(load_variables, opening_line):
    with pytest.raises(ScenetagError, match=r"line 3: close the quote.*SCENETAG_HOME") as refusal:
        load_variables(b"A=1\n\n" + opening_line + b"\nSCENETAG_HOME=x\nB=\"b\"\nC='c'\n")
    assert "secret" not in str(refusal.value)


def test_multiline_value_of_another_program_is_ignored(load_variables):
    assert load_variables(b'KEY="first\nsecond="\nSCENETAG_HOME=x\n')["SCENETAG_HOME"] == "x"


@pytest.mark.parametrize("name", ["SCENETAG_DATABSE_URL", "SCENTAG_DATABASE_URL"])
def test_misspelt_setting_is_named_with_the_file(load_variables, name):
    with pytest.raises(ScenetagError, match=rf"\.env: {name} is not a setting.*SCENETAG_DATABASE_URL"):
        load_variables(f"{name}=postgresql:///photos\n".encode())


def test_commands_read_the_file_in_the_working_directory(external):
    (external.directory / ".env").write_text("SCENETAG_LEASE_SECONDS=many\n")
    assert "SCENETAG_LEASE_SECONDS is wrong" in external.run_expecting_error("status")


def test_non_ascii_value_names_the_same_directory_under_an_ascii_locale(tmp_path):
    (tmp_path / ".env").write_text("SCENETAG_HOME=été 猫\n", encoding="utf-8")
    script = """if True:
        import pathlib, sys
        from scenetag.pipeline import env_file, settings
        assert sys.getfilesystemencoding() == "ascii"
        env_file.load_env_file(pathlib.Path(".env"))
        settings.load_settings().home.mkdir()"""
    environment = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True)
    assert (tmp_path / "été 猫").is_dir()
