"""The package as users install it: outside the checkout, from a wheel or a git URL."""

import contextlib
import importlib.metadata
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest
from uv import find_uv_bin

from tests.support.commands import Commands
from tests.support.samples import read_sample, write_files

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """uv builds it from the sdist, so a file that the sdist lacks is missing here too."""
    output_directory = tmp_path_factory.mktemp("dist")
    subprocess.run([find_uv_bin(), "build", "--python", sys.executable, "-o", output_directory, ROOT], check=True)
    (wheel,) = output_directory.glob("*.whl")
    return wheel


def install_package(environment, requirement):
    """Installs into a new virtual environment, and returns its site-packages."""
    venv.create(environment, symlinks=True)
    options = ["--python", environment / "bin/python", "--no-deps", "--no-cache"]
    subprocess.run([find_uv_bin(), "pip", "install", *options, requirement], check=True)
    # Shares gigabytes of libraries, but not the checkout: Python skips the .pth files of a directory added this way.
    (site_packages,) = environment.glob("lib/*/site-packages")
    (site_packages / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    return site_packages


def list_package_files(wheel):
    return {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}


def test_wheel_contains_every_package_file_under_one_import_name(wheel):
    expected = {
        str((directory / name).relative_to(ROOT))
        for directory, _, names in (ROOT / "scenetag").walk(follow_symlinks=True)
        for name in names
        if directory.name != "__pycache__"
    }
    assert {Path(name).suffix for name in expected} >= {".safetensors", ".txt", ".css", ".html"}
    assert list_package_files(wheel) == expected
    heads = [member for member in zipfile.ZipFile(wheel).infolist() if member.filename.endswith(".safetensors")]
    assert sum(member.file_size for member in heads) <= 40_000_000


def test_wheel_tags_photos_beside_modules_named_like_its_subpackages(wheel, tmp_path):
    site_packages = install_package(tmp_path / "environment", wheel)
    script = b"""
import migrations, pipeline, workers
import scenetag.migrations, scenetag.pipeline.db.migration, scenetag.workers.models.registry
print(migrations.OWNER, pipeline.OWNER, workers.OWNER, scenetag.workers.__file__)"""
    modules = dict.fromkeys(["migrations.py", "pipeline.py", "workers.py"], b"OWNER = 'user'")
    write_files(tmp_path, {"photos/cat.png": read_sample("cat.png"), "script.py": script, **modules})
    output = subprocess.check_output([tmp_path / "environment/bin/python", tmp_path / "script.py"], text=True)
    assert output == f"user user user {site_packages}/scenetag/workers/__init__.py\n"

    program = tmp_path / "environment/bin/scenetag"
    with contextlib.closing(Commands(tmp_path, program, SCENETAG_HOME="home", PYTHONPATH=tmp_path)) as scenetag:
        assert {"tag": "cat", "kind": "object", "photos": 1} in scenetag.json("run", "photos")["top_tags"]


def test_git_url_installs_the_same_files_as_the_wheel(wheel, tmp_path):
    repository = tmp_path / "repository.git"
    subprocess.run(["git", "init", "--quiet", "--bare", repository], check=True)
    git = [
        "git",
        "--git-dir",
        repository,
        "--work-tree",
        ROOT,
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@localhost",
    ]
    for arguments in (["add", "--all"], ["commit", "--quiet", "--no-gpg-sign", "--no-verify", "--message=test"]):
        subprocess.run([*git, *arguments], cwd=ROOT, check=True)
    site_packages = install_package(tmp_path / "environment", f"git+{repository.as_uri()}")
    (distribution,) = importlib.metadata.distributions(name="scenetag", path=[str(site_packages)])
    assert {str(file) for file in distribution.files if file.parts[0] == "scenetag"} == list_package_files(wheel)
