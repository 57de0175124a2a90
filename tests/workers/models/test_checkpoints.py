"""Downloads by the real hub client from a mock hub on loopback."""

import hashlib
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from scenetag.workers.models.backbones import SIGLIP


class MockHubHandler(BaseHTTPRequestHandler):
    """Serves each file's URL path as its content."""

    def do_HEAD(self):
        self.send_response(200)
        self.send_header("X-Repo-Commit", SIGLIP.checkpoint.revision)
        self.send_header("ETag", hashlib.sha256(self.path.encode()).hexdigest())
        self.send_header("Content-Length", str(len(self.path)))
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(self.path.encode())


@pytest.fixture
def hub_url():
    with ThreadingHTTPServer(("127.0.0.1", 0), MockHubHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://localhost:{server.server_port}"
        server.shutdown()


def test_download_survives_a_huge_timeout_and_includes_the_tokenizer(hub_url, tmp_path):
    script = "from scenetag.workers.models.backbones import SIGLIP; SIGLIP.checkpoint.resolve_directory(None)"
    environment = {
        "HF_ENDPOINT": hub_url,
        "HF_HOME": str(tmp_path),
        "HF_HUB_ETAG_TIMEOUT": "1500000000",
        "HF_HUB_DOWNLOAD_TIMEOUT": "1500000000",
        "PATH": os.defpath,
    }
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)
    (snapshot,) = tmp_path.glob("hub/*/snapshots/*")
    assert {path.name for path in snapshot.iterdir()} == {"config.json", "model.safetensors", "tokenizer.json"}


def test_download_reports_progress_to_the_callback_and_prints_no_bar(hub_url, tmp_path):
    script = """
from scenetag.pipeline.progress import use_progress_callback
from scenetag.workers.models.backbones import SIGLIP
with use_progress_callback(lambda event: print(event.description, event.total)):
    SIGLIP.checkpoint.resolve_directory(None)"""
    # TQDM_POSITION makes the hub client draw its bars without a terminal.
    environment = {"HF_ENDPOINT": hub_url, "HF_HOME": str(tmp_path), "TQDM_POSITION": "-1", "PATH": os.defpath}
    process = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (0, "")
    # The start, the only chunk and the end.
    assert process.stdout.splitlines().count(f"Downloading model.safetensors, MB {SIGLIP.checkpoint.megabytes}") == 3
