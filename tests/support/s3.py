"""A real S3 server (SeaweedFS) in a sealed network namespace."""

import json
import secrets
import subprocess
import tempfile
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from oarlock.localcluster.commands import tail, wait_until
from oarlock.localcluster.programs import from_conda_forge
from tests.support.sealed import sealed_network

PORT = 8333
BUCKET = "bucket"
# SeaweedFS's parts find each other through sockets with fixed names in /tmp, so two servers would get mixed up.
PRIVATE_TMP = [
    *("setpriv", "--pdeathsig=KILL", "unshare", "--mount", "sh", "-ec"),
    'exec 3<"$0"; mount --bind . /tmp; exec /proc/self/fd/3 "$@"',
]


@dataclass(frozen=True)
class S3Server:
    env: dict[str, str]  # the endpoint and credentials, as the usual AWS_* variables
    inside: Callable[[list], list[str]]  # turns a command into one that can reach the server
    process: subprocess.Popen
    bucket: str = BUCKET


def weed():
    return from_conda_forge("seaweedfs", ["seaweedfs==4.18"]) / "bin/weed"


@contextmanager
def s3_server():
    """In a `@sealed` test the server shares the test's namespace, so clients in the test's own process reach it."""
    with sealed_network() as inside, serve_s3(inside, "127.0.0.1") as server:
        yield server


@contextmanager
def serve_s3(inside, address):
    """Serve at `address` of the namespace that `inside` enters, such as a local cluster's. One at a time in each."""
    key, secret = secrets.token_hex(8), secrets.token_hex(16)
    identity = {"name": "test", "credentials": [{"accessKey": key, "secretKey": secret}], "actions": ["Admin"]}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        flags = [
            *("-dir=/tmp", "-ip=127.0.0.1", "-master.telemetry=false", "-master.peers=none"),
            *("-volume.port=8380", "-volume.max=64", "-volume.minFreeSpace=0", "-master.volumeSizeLimitMB=1024"),
            *("-s3", f"-s3.ip.bind={address}", f"-s3.port={PORT}", "-s3.port.iceberg=0", "-s3.config=s3.json"),
        ]
        log = folder / "log"
        with log.open("w") as output:
            command = inside([*PRIVATE_TMP, weed(), "-logtostderr", "server", *flags])
            process = subprocess.Popen(command, cwd=folder, stdout=output, stderr=output)
        try:
            endpoint = f"http://{address}:{PORT}"
            curl = ["curl", "--fail", "--silent", "--noproxy", "*", "--aws-sigv4", "aws:amz:us-east-1:s3"]
            curl += ["--user", f"{key}:{secret}", "--header", "x-amz-content-sha256: UNSIGNED-PAYLOAD"]

            def made_bucket():
                assert process.poll() is None, tail(log.read_text())
                return subprocess.run(inside([*curl, "--request", "PUT", f"{endpoint}/{BUCKET}"])).returncode == 0

            wait_until(made_bucket, "the S3 server")
            env = {
                "AWS_ENDPOINT_URL": endpoint,
                "AWS_ACCESS_KEY_ID": key,
                "AWS_SECRET_ACCESS_KEY": secret,
                "AWS_REGION": "us-east-1",
                "AWS_ALLOW_HTTP": "true",
                "AWS_EC2_METADATA_DISABLED": "true",
            }
            yield S3Server(env, inside, process)
        finally:
            process.kill()
            process.wait()
