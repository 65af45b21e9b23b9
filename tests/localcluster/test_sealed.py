import subprocess
from pathlib import Path

import pytest
from obstore.exceptions import BaseError
from obstore.store import S3Store

from tests.support.s3 import s3_server
from tests.support.sealed import sealed, sealed_network


def test_commands_share_one_network_that_has_no_route():
    with sealed_network() as inside:
        first, second = (subprocess.check_output(inside(["readlink", "/proc/self/ns/net"]), text=True) for _ in "12")
        routes = subprocess.check_output(inside(["cat", "/proc/net/route"]), text=True).splitlines()[1:]
    assert first == second != f"{Path('/proc/self/ns/net').readlink()}\n"
    assert routes == []


@sealed
def test_the_s3_server_stores_objects_and_checks_credentials(monkeypatch):
    with s3_server() as server:
        for name, value in server.env.items():
            monkeypatch.setenv(name, value)
        store = S3Store(server.bucket)
        store.put("a/b", b"content", mode="create")
        assert store.get("a/b").bytes() == b"content"
        with pytest.raises(BaseError, match="SignatureDoesNotMatch"):
            S3Store(server.bucket, secret_access_key="wrong").get("a/b")
