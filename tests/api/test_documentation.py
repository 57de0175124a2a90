"""The documented examples, as one plain script with the real models, and what importing the package costs."""

import ast
import json
import os
import re
import subprocess
import sys

import pytest

import scenetag
from tests.support.samples import read_sample, write_files

# Collects the examples' own output, so that anything on stdout or stderr comes from scenetag.
PROLOGUE = """
import json, logging, os, signal
import PIL.Image

def get_process_state():
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    logging_state = logging.root.level, logging.root.manager.disable, [*logging.root.handlers]
    return handlers, logging_state, os.sched_getscheduler(0), PIL.Image.MAX_IMAGE_PIXELS

initial_state, output_lines = get_process_state(), []

def print(*values):
    output_lines.append(" ".join(map(str, values)))
"""
EPILOGUE = """
assert get_process_state() == initial_state
Path("output.json").write_text(json.dumps(output_lines))
"""


def read_examples(path):
    return re.findall(r"```python\n(.*?)```", path.read_text(), re.DOTALL)


def parse_scores(line):
    """The last digits of a keyword's score depend on the size of its batch."""
    return {(name, kind): score for name, kind, score in ast.literal_eval(line)}


def test_documented_examples_run_silently_and_leave_process_state_unchanged(
    tmp_path, database_url, broker, pytestconfig
):
    write_files(tmp_path / "photos", {name: read_sample(name) for name in ("cat.png", "coffee.png")})
    examples = [
        code for page in ("docs/python.md", "README.md") for code in read_examples(pytestconfig.rootpath / page)
    ]
    (tmp_path / "script.py").write_text("".join([PROLOGUE, *examples, EPILOGUE]))
    environment = {**os.environ, "SCENETAG_DATABASE_URL": database_url, "SCENETAG_BROKER_URL": broker.url}
    process = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, env=environment, capture_output=True)
    assert (process.returncode, process.stdout + process.stderr) == (0, b"")

    lines = json.loads((tmp_path / "output.json").read_text())
    assert "('cat', 'object'," in lines[0]
    assert "('cup', 'object'," in lines[1]
    assert parse_scores(lines[2]) == pytest.approx(parse_scores(lines[0]), abs=1e-5)
    assert lines[3] == "cannot read missing.jpg: No such file or directory"
    assert lines[6] == "2 0"
    assert lines[7].split()[0].endswith("photos/coffee.png")
    assert ast.literal_eval(lines[8]) == [str(tmp_path / "photos/cat.png")]
    assert "'espresso'" in lines[9]
    assert "coffee.png" in (tmp_path / "espresso.csv").read_text()
    assert "Scanning files 2 None" in lines
    assert lines[-4].startswith("'June' is not a date")
    assert (lines[-3], lines[-1]) == ("2", str([str(tmp_path / "photos/cat.png")]))
    assert parse_scores(lines[-2]) == pytest.approx(parse_scores(lines[0]), abs=1e-5)


def test_every_public_method_and_name_is_documented_and_importable(pytestconfig):
    page = (pytestconfig.rootpath / "docs/python.md").read_text()
    methods = [name for cls in (scenetag.Library, scenetag.Tagger) for name in vars(cls) if not name.startswith("_")]
    assert [name for name in methods if f"{name}(" not in page] == []
    assert [getattr(scenetag, name).__name__ for name in scenetag.__all__] == scenetag.__all__


def test_importing_the_package_imports_no_submodule_or_dependency():
    script = "import sys; before = {*sys.modules}; import scenetag; print(*{*sys.modules} - before)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert [name for name in modules if name.partition(".")[0] not in sys.stdlib_module_names] == ["scenetag"]
