import pytest

from scenetag.pipeline.diagnostics import check_pgvector_version


@pytest.mark.parametrize(
    ("available", "installed", "is_embedded", "expected_state", "expected_text"),
    [
        ("0.8.6", "0.8.6", False, "warning", "CVE-2026-103484"),
        ("0.8.6", None, False, "warning", "CVE-2026-103484"),
        ("0.8.1", "0.8.7", False, "warning", "CVE-2026-103484"),
        ("0.8.7", "0.8.6", False, "ok", "0.8.7"),
        ("0.8.10", "0.8.10", False, "ok", "0.8.10"),
        ("1.0.0", "0.6.2", False, "failed", "minimum, 0.7.0"),
        ("0.8.1", "0.8.6", True, "ok", "0.8.1"),
    ],
)
def test_pgvector_advice_depends_on_version_and_server(
    available, installed, is_embedded, expected_state, expected_text
):
    state, message = check_pgvector_version(available, installed, is_superuser=True, is_embedded=is_embedded)
    assert state == expected_state
    assert expected_text in message
