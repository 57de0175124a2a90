"""The gallery through its API and, where Chromium is installed, in a browser."""

import io
import re
import shutil
import signal
import stat
from urllib.error import HTTPError
from urllib.request import urlopen

import pytest
from fastapi.testclient import TestClient
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from scenetag import Library, Settings
from scenetag.pipeline.errors import ScenetagError
from scenetag.web.access import resolve_token
from scenetag.web.app import create_app
from tests.support.samples import read_sample, upload_files, write_files
from tests.support.servers import wait_until
from tests.support.tagged_library import HOSTILE_CAMERA, HOSTILE_NAME, execute_sql, get_file_names

pytest_plugins = ["tests.support.tagged_library"]

TOKEN = "a-token-for-the-tests"
AUTHORIZATION = {"Authorization": f"Bearer {TOKEN}"}
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
TIMEOUT_MS = 120_000


def create_client(library, headers=AUTHORIZATION):
    return TestClient(
        create_app(Library(library.settings, cache=library.directory / "cache"), token=TOKEN),
        headers=headers,
        base_url="http://localhost:8000",
    )


def get_photo_id(library, name):
    return execute_sql(library.database, "SELECT id FROM photos WHERE uri = :uri", uri=str(library.photos / name))[0][
        "id"
    ]


def test_the_api_gives_what_the_pages_show_and_describes_itself(library):
    client, cat = create_client(library), get_photo_id(library, "cat.png")
    assert sorted(get_file_names(client.get("/api/photos?tag=Animal&since=").json()["photos"])) == ["cat.png", "猫.png"]
    assert get_file_names(client.get(f"/api/photos?like={cat}&limit=1").json()["photos"]) == ["猫.png"]
    assert {"kind": "group", "tag": "animal", "photos": 2} in client.get("/api/facets").json()["tags"]
    temple = client.get(f"/api/photos/{get_photo_id(library, 'temple.jpg')}").json()
    assert "temple" in {scene["tag"] for scene in temple["scenes"]}
    assert get_file_names(temple["similar"])[0] == "temple small.jpg"
    assert client.get("/api/status").json()["failures"][0]["example"].endswith("broken.jpg")
    assert {"/api/photos", "/api/facets", "/api/status"} <= client.get("/openapi.json").json()["paths"].keys()


def test_bad_requests_get_a_reason(library):
    client = create_client(library)
    for query in ("since=June", "limit=0", "min_score=nan&tag=cat", "like=/etc/hostname", "tag=%00", "source=ftp://x"):
        response = client.get(f"/api/photos?{query}")
        assert (response.status_code, type(response.json()["detail"])) == (422, str), query
    assert "<b>" not in client.get("/?since=<b>").text
    assert client.get(f"/photos/{10**30}").status_code == 422
    assert client.get(f"/api/photos/{get_photo_id(library, 'cat.png')}/activation?category=x").status_code == 422


def test_images_are_small_and_carry_no_exif(library):
    client, photo = create_client(library), get_photo_id(library, HOSTILE_NAME)
    thumbnail, preview = (
        Image.open(io.BytesIO(client.get(f"/api/photos/{photo}/{size}").content)) for size in ("thumbnail", "preview")
    )
    assert (thumbnail.size, preview.size) == ((540, 364), (741, 500))
    assert not thumbnail.getexif()
    assert not preview.getexif()


def test_only_the_catalogued_content_is_served(library, tmp_path):
    client, coffee, cat = create_client(library), get_photo_id(library, "coffee.png"), get_photo_id(library, "cat.png")
    assert client.get(f"/api/photos/{cat}/thumbnail").status_code == 200
    execute_sql(library.database, "UPDATE ledger.files SET status = 'deleted' WHERE id = :id", id=cat)
    # As if another picture had taken the file's place.
    write_files(tmp_path, {"swapped.png": read_sample("astronaut.png")})
    execute_sql(library.database, "UPDATE ledger.sources SET uri = :uri", uri=f"{tmp_path.parent}/")
    execute_sql(
        library.database, "UPDATE ledger.files SET uri = :uri WHERE id = :id", uri=f"{tmp_path}/swapped.png", id=coffee
    )
    assert "has changed" in client.get(f"/api/photos/{coffee}/preview").json()["detail"]
    for photo in (cat, coffee, get_photo_id(library, "broken.jpg"), 999):
        assert client.get(f"/api/photos/{photo}/thumbnail").status_code == 404
    assert client.get("/static/%2e%2e/app.py").status_code == 404


def test_a_photo_in_a_bucket_is_read_from_its_recorded_endpoint(library, s3, bucket):
    cat = get_photo_id(library, "cat.png")
    upload_files(s3, bucket, {"cat.png": read_sample("cat.png")})
    execute_sql(
        library.database, "UPDATE ledger.sources SET uri = :uri, endpoint = :url", uri=f"s3://{bucket}/", url=s3.url
    )
    execute_sql(
        library.database, "UPDATE ledger.files SET uri = :uri WHERE id = :id", uri=f"s3://{bucket}/cat.png", id=cat
    )
    assert Image.open(io.BytesIO(create_client(library).get(f"/api/photos/{cat}/thumbnail").content)).size == (451, 300)


def test_forget_removes_only_the_thumbnails_that_no_remaining_photo_uses(library):
    client, cache = create_client(library), library.directory / "cache"
    for name in ("cat.png", "coffee.png", "temple.jpg"):
        assert client.get(f"/api/photos/{get_photo_id(library, name)}/thumbnail").status_code == 200
    execute_sql(library.database, "UPDATE ledger.files SET status = 'deleted' WHERE uri ~ '(cat|coffee).png$'")
    with Library(library.settings, cache=cache) as api:
        assert api.forget_photos(only_deleted=True) == 2
        expected = {api.get_photo(library.photos / name).sha256 for name in ("copies/猫.png", "temple.jpg")}
        assert {path.stem for path in cache.rglob("*.jpg")} == expected
        api.forget_photos(library.photos)
    assert [*cache.rglob("*.jpg")] == []


def test_token_is_stored_privately_and_replaced_once_exposed(tmp_path):
    settings, file = Settings(home=tmp_path / "home"), tmp_path / "home/gallery-token"
    token = resolve_token(settings)
    assert token == resolve_token(settings) != resolve_token(Settings(home=tmp_path / "other"))
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    file.chmod(0o644)
    assert token != resolve_token(settings) == file.read_text().strip()
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    assert resolve_token(Settings(gallery_token=TOKEN)) == TOKEN
    with pytest.raises(ScenetagError, match="16 or more"):
        resolve_token(Settings(gallery_token="short"))


def test_a_token_is_required_for_everything(library):
    client = create_client(library, headers={})
    for path in (
        "/",
        "/?token=wrong",
        "/?token=é",
        "/?token=",
        "/api/status",
        "/api/photos/1/thumbnail",
        "/openapi.json",
    ):
        assert client.get(path).status_code == 401
    assert client.get("/api/status", headers={"Host": "photos.example"}).status_code == 401
    assert client.get("/api/status", headers=AUTHORIZATION).status_code == 200
    redirect = client.get(f"http://localhost:8000//photos.example/?token={TOKEN}", follow_redirects=False)
    assert redirect.headers["location"] == "/photos.example/"
    assert "Max-Age" in redirect.headers["set-cookie"]
    assert str(client.get(f"/?token={TOKEN}").url) == "http://localhost:8000/"
    assert str(client.get(f"/?tag=cat&token={TOKEN}&tag=animal").url) == "http://localhost:8000/?tag=cat&tag=animal"
    assert client.get("/api/status").status_code == 200
    for site in ("cross-site", "same-site"):
        assert client.get("/api/status", headers={"Sec-Fetch-Site": site, "Sec-Fetch-Dest": "image"}).status_code == 403


def test_serve_on_loopback_requires_its_stored_token(library):
    server = library.start("serve", "--port", "0", SCENETAG_HOME=library.directory, SCENETAG_CACHE=library.directory)
    url, token = wait_until(lambda: re.search(r"(http://\S+/)\?token=(\S+)\n", server.log.read_text())).groups()
    assert (library.directory / "gallery-token").read_text().strip() == token
    with pytest.raises(HTTPError, match="401"):
        urlopen(f"{url}api/photos").close()
    with urlopen(f"{url}api/photos?token={token}") as response:
        assert b"cat.png" in response.read()


def test_empty_source_is_an_error_except_in_the_filter_form(library):
    client = create_client(library)
    for path in ("/", "/facets", "/api/photos", "/api/facets"):
        for source in ("", "%20", "s3://"):
            response = client.get(f"{path}?source={source}")
            assert (response.status_code, "source is empty" in response.text) == (422, True)
    assert str(client.get("/filter?since=2023&until=&source=&tag=cat").url).endswith("/?tag=cat&since=2023")


@pytest.fixture
def page(library):
    """A browser on `scenetag serve`. A dialog, an error or a request to anywhere else fails the test."""
    if not CHROMIUM:
        pytest.skip("needs chromium on the PATH")
    server = library.start("serve", "--port", "0", SCENETAG_GALLERY_TOKEN=TOKEN)
    url_match = wait_until(lambda: re.search(r"(http://127\.0\.0\.1:\d+/)\S+", server.log.read_text()))
    unexpected_events = []
    expect.set_options(timeout=TIMEOUT_MS)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu", "--disable-quic"])
        page = browser.new_page(base_url=url_match[1])
        page.set_default_timeout(TIMEOUT_MS)
        page.on("dialog", lambda dialog: unexpected_events.append(dialog.message) or dialog.dismiss())
        page.on("pageerror", lambda error: unexpected_events.append(error))
        page.on("console", lambda message: message.type == "error" and unexpected_events.append(message.text))
        page.on(
            "request", lambda request: request.url.startswith(url_match[1]) or unexpected_events.append(request.url)
        )
        page.goto(url_match[0])
        yield page
        browser.close()
    assert unexpected_events == []
    server.send_signal(signal.SIGINT)
    assert server.wait() == 0


def test_the_keyboard_leads_from_a_search_to_a_photos_boxes_and_map_with_hostile_text_as_text(page):
    page.keyboard.press("/")
    page.keyboard.type("a red motorcycle\n")
    expect(page.locator("#count")).to_have_text("1 photo")
    page.keyboard.press("ArrowRight")
    page.keyboard.press("Enter")
    expect(page.locator("h1")).to_have_text(HOSTILE_NAME)
    expect(page.locator(".facts dl")).to_contain_text(HOSTILE_CAMERA)
    expect(page.locator(".boxes text", has_text=re.compile(r"motorcycle · \d votes")).last).to_be_visible()
    expect(page.locator(".similar li")).to_have_count(6)
    expect(page.locator("#picture")).to_have_js_property("naturalWidth", 741)
    assert page.locator(".boxes").bounding_box() == page.locator("#picture").bounding_box()
    page.wait_for_load_state()
    page.locator("[data-map]").first.press("Enter")
    expect(page.locator("#activation")).to_be_visible()
    page.keyboard.press("Escape")
    expect(page.locator("#q")).to_have_value("a red motorcycle")


def test_on_a_phone_the_grid_grows_facets_filter_and_no_page_is_too_wide(page, library):
    page.set_viewport_size({"width": 360, "height": 740})
    page.goto("/?limit=3")
    expect(page.locator(".grid li")).to_have_count(7)
    page.get_by_text("Tags and filters").click()
    page.get_by_role("link", name="animal 2").click()
    expect(page.locator("#count")).to_have_text("2 photos")
    expect(page.locator(".grid li")).to_have_count(2)
    for path in ("/", f"/photos/{get_photo_id(library, HOSTILE_NAME)}", "/status"):
        page.goto(path)
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
    expect(page.locator("main")).to_contain_text("broken.jpg")
