"""Who may read the live page."""

import http.client
from urllib.parse import urlsplit

import pytest

from p2pavg.diagnose import server
from p2pavg.diagnose.model import from_json
from p2pavg.net.access.key import NO_KEY
from p2pavg.net.address import Address
from p2pavg.net.host.system import System
from tests.cli.test_commands import SAVED
from tests.dht.swarm import KEY, OTHER_KEY

PATHS = ("/", "/page.json", "/diagnosis.json", "/metrics")


async def source(watched):
    return from_json(SAVED.read_bytes())


def serving(key=KEY):
    return server.serving(Address.of("127.0.0.1", 0), source, 600, key)


@pytest.fixture
def beyond_loopback(monkeypatch):
    monkeypatch.setattr(Address, "is_loopback", False)


def status(url, path, **headers):
    connection = http.client.HTTPConnection("127.0.0.1", urlsplit(url).port, timeout=30)
    try:
        connection.request("GET", path, headers=headers)
        return connection.getresponse().status
    finally:
        connection.close()


def test_on_loopback_only_a_local_host_is_answered():
    with serving() as url:
        assert "token" not in url
        for host in ("localhost", "LOCALHOST:9", "127.0.0.1:7080", "[::1]:80"):
            assert status(url, "/metrics", Host=host) == 200
        for host in ("example.com", "localhost.example.com", "127.0.0.1.example.com:80", "", "[", "a:b", "é"):
            assert {status(url, path, Host=host) for path in (*PATHS, "/healthz")} <= {400, 403}, host


def test_beyond_loopback_all_but_the_health_check_needs_the_token(beyond_loopback):
    with serving() as url:
        token = urlsplit(url).query.removeprefix("token=")
        assert status(url, "/healthz") == 200
        for path in PATHS:
            assert status(url, f"{path}?token={token}") == status(url, path, Authorization=f"Bearer {token}") == 200
            for wrong in ("", "?token=", f"?token={token[:-1]}", "?token=%ff%c3%a9", f"?token={OTHER_KEY.page_token}"):
                assert status(url, path + wrong, Host="localhost", Authorization="Bearer é") == 401
        assert status(url, "/healthz/../metrics") != 200


def test_the_token_is_the_same_after_a_restart_unless_there_is_no_key(beyond_loopback):
    def token(key):
        with serving(key) as url:
            return urlsplit(url).query

    assert token(KEY) == token(KEY) != token(OTHER_KEY)
    assert token(NO_KEY) != token(NO_KEY)


def test_the_link_of_a_page_on_all_interfaces_names_one_of_them(monkeypatch):
    monkeypatch.setattr(System, "local_ips", lambda _: ["2001:db8::1", "192.0.2.1", "127.0.0.1"])
    links = [server._link(host, 80) for host in ("0.0.0.0", "::", "192.0.2.9")]
    assert links == ["http://192.0.2.1:80/", "http://[2001:db8::1]:80/", "http://192.0.2.9:80/"]
