"""The catalog through its tunnel, with the real far end as a process."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from oarlock_workers.adapters import Catalog
from oarlock_workers.adapters.tunnel import PING, Tunnel
from oarlock_workers.storage import ObjectNotFound, StorageError
from tests.adapters.catalogs import collect, stored
from tests.adapters.folders import peft_folder


@pytest.fixture
def far_end(catalog, tmp_path):
    (tmp_path / "scratch").mkdir()
    environment = os.environ | {"OARLOCK_CATALOG_URI": catalog.location.uri, "TMPDIR": str(tmp_path / "scratch")}
    command = [sys.executable, "-m", "oarlock_workers.adapters", "tunnel"]
    with subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield process


@pytest.fixture
def tunnel(far_end):
    sending = threading.Lock()

    def send(data):
        with sending, suppress(BrokenPipeError):
            while data:
                data = data[os.write(far_end.stdin.fileno(), data) :]

    def receive():
        while data := os.read(far_end.stdout.fileno(), 4093):  # never at the edge of a frame
            tunnel.received(data)
        tunnel.closed("the pod is gone")

    tunnel, reader = Tunnel("pvc://claim", send), threading.Thread(target=receive)
    reader.start()
    send(PING)
    tunnel.greet()
    yield tunnel
    far_end.stdin.close()
    reader.join()


def test_a_catalog_works_through_it_as_it_does_directly(catalog, tunnel, tmp_path):
    remote, folders = Catalog(tunnel), [peft_folder(tmp_path / str(seed), seed) for seed in range(12)]
    assert {entry.sequence for _, entry in remote.publish_many(("billing", each) for each in folders)} == {
        *range(1, 13)
    }
    remote.rollback("billing")
    assert list(remote.history("billing")) == list(catalog.history("billing"))
    assert len(collect(remote).revisions) == 11
    assert stored(catalog) == {remote.resolve("billing")}
    with pytest.raises(ObjectNotFound):
        tunnel.read("nothing")
    with pytest.raises(StorageError, match="would leave"):
        tunnel.read("../0/adapter_config.json")


def test_large_files_and_long_listings_arrive_whole(catalog, tunnel, tmp_path):
    (tmp_path / "large").write_bytes(data := os.urandom((7 << 20) + 1))
    with ThreadPoolExecutor() as pool:
        list(pool.map(tunnel.write, ["a", "b"], [tmp_path / "large"] * 2))
    tunnel.download("a", tmp_path / "back")
    assert (tmp_path / "back").read_bytes() == catalog.location.read("b") == data
    assert list(tmp_path.glob("scratch/*/*")) == []
    (folder := catalog.location.path / "many").mkdir()
    for number in range(2000):
        os.link(tmp_path / "back", folder / str(number))
    assert sorted(found.key for found in tunnel.walk("many")) == sorted(catalog.location.keys("many"))


def test_when_the_far_end_dies_calls_fail_with_the_cause(far_end, tunnel):
    far_end.kill()
    for _ in range(2):
        with pytest.raises(StorageError, match="lost the connection to pvc://claim: the pod is gone"):
            tunnel.read("catalog.json")
