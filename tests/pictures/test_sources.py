"""Files and URLs are read only where the operator allows. All hosts here are the test's own."""

import os
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote

import pytest
from yarl import URL

from shardline.gateway.pictures import download
from tests.pictures.drawings import noise, part, saved, user

CHAT = "/v1/chat/completions"
IMAGE = noise(32, 32)


class Site(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        _, action, rest = self.path.split("/", 2)
        self.send_response({"to": 302, "loop": 302, "gone": 404}.get(action, 200))
        self.send_header("Location", unquote(rest) if action == "to" else self.path)
        self.end_headers()
        with suppress(OSError):
            while action == "endless":
                self.wfile.write(bytes(4096))
            if action == "silent":
                self.rfile.read(1)
            self.wfile.write(saved(IMAGE))

    def log_message(self, *_):
        pass


@pytest.fixture
def sites():
    servers = [ThreadingHTTPServer(("127.0.0.1", 0), Site) for _ in range(2)]
    for server in servers:
        server.asked, server.host = [], f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    yield servers
    for server in servers:
        server.shutdown()
        server.server_close()


def is_read(gateway, url):
    gateway.post(CHAT, messages=[user(part(url))])
    return gateway.fleet.requests[-1].pictures[0].pixels == IMAGE.tobytes()


def refusal(gateway, url):
    return gateway.refusal(CHAT, messages=[user(part(url))])["message"]


def test_by_default_only_data_is_read(gateway, sites, tmp_path):
    IMAGE.save(tmp_path / "a.png")
    assert "--media-hosts" in refusal(gateway, f"http://{sites[0].host}/ok/")
    assert "--media-path" in refusal(gateway, f"file://{tmp_path}/a.png")
    assert "a ftp: URL" in refusal(gateway, f"ftp://{sites[0].host}/ok/")
    assert not sites[0].asked


def test_every_host_on_the_way_must_be_allowed(start, sites, tmp_path):
    own, other = sites
    IMAGE.save(tmp_path / "a.png")
    gateway = start(media_hosts=(own.host,), media_path=tmp_path)
    assert is_read(gateway, f"http://{own.host}/ok/é 1.png")
    assert is_read(gateway, f"HTTP://{own.host}/to//ok/")
    source = {"type": "url", "url": f"http://{own.host}/ok/"}
    gateway.post("/v1/messages", messages=[user({"type": "image", "source": source})])
    assert gateway.fleet.requests[-1].pictures
    for url in (
        f"http://{other.host}/ok/",
        f"http://{own.host}@{other.host}/ok/",
        f"http://{own.host}/to/{quote(f'http://{other.host}/ok/', safe='')}",
        f"http://{own.host}/to/{quote(f'file://{tmp_path}/a.png', safe='')}",
    ):
        assert "--media-hosts" in refusal(gateway, url)
    assert not other.asked


def test_a_star_allows_no_address_of_this_machine(start, sites):
    gateway = start(media_hosts=("*",))
    for host in "127.0.0.1", "localhost", "[::ffff:127.0.0.1]":
        message = refusal(gateway, f"http://{host}:{sites[0].server_port}/ok/")
        assert "--media-hosts allows only public addresses" in message
    assert not sites[0].asked


def test_a_download_has_limits(start, sites, monkeypatch):
    gateway = start(media_hosts=(sites[0].host,), image_max_bytes=50_000)
    words = {"endless": "--image-max-bytes", "loop": "5 redirects", "gone": "answered 404"}
    for action, expected in words.items():
        assert expected in refusal(gateway, f"http://{sites[0].host}/{action}/")
    assert "download failed" in refusal(gateway, "http://[")
    monkeypatch.setattr(download, "DOWNLOAD_SECONDS", 0.1)
    assert "0.1 seconds" in refusal(gateway, f"http://{sites[0].host}/silent/")


@pytest.mark.parametrize(
    "url, pattern, matches",
    [
        ("https://A.example/x", "a.example", True),
        ("https://a.example:8443/x", "a.example", True),
        ("https://a.example/x", "a.example:443", True),
        ("http://a.example/x", "a.example:443", False),
        ("https://b.a.example/x", "a.example", False),
        ("https://b.a.example/x", "*.a.example", True),
        ("https://ba.example/x", "*.a.example", False),
        ("https://a.example.test/.a.example", "*.example", False),
        ("http://[2001:db8::1]:81/", "[2001:db8::1]", True),
    ],
)
def test_hosts_match_whole(url, pattern, matches):
    """Nothing is fetched."""
    assert bool(download.matching_hosts(URL(url), (pattern,))) == matches


def test_files_stay_within_their_folder(start, tmp_path):
    folder = tmp_path / "media"
    (folder / "sub").mkdir(parents=True)
    for path in folder / "sub/é 1.png", tmp_path / "media.png":
        IMAGE.save(path)
    (folder / "large.png").write_bytes(bytes(5001))
    links = {"in.png": "sub/é 1.png", "out.png": "../media.png", "up": "..", "loop": "loop"}
    for name, target in links.items():
        (folder / name).symlink_to(target)
    (tmp_path / "mounted").symlink_to(folder)
    os.mkfifo(folder / "pipe")
    gateway = start(media_path=tmp_path / "mounted", image_max_bytes=5000)
    for name in "sub/é 1.png", quote("sub/é 1.png"), "in.png", f"{folder}/in.png":
        assert is_read(gateway, f"file://{name}")
    for name in (
        *("../media.png", "%2e%2e/media.png", f"{tmp_path}/media.png", "../absent.png"),
        *("out.png", "up/media.png", "loop/../out.png"),
    ):
        assert "outside the folder of --media-path" in refusal(gateway, f"file://{name}")
    for name in "absent.png", "sub", "pipe", "loop", "a%00", "a" * 5000:
        assert "--media-path" in refusal(gateway, f"file://{name}")
    assert "--image-max-bytes" in refusal(gateway, "file://large.png")
