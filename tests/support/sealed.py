"""Network namespaces with nothing but loopback, for programs that would otherwise probe outside addresses."""

import fcntl
import functools
import os
import socket
import struct
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

MARKER = "OARLOCK_SEALED_NETWORK"
SIOCSIFFLAGS, IFF_UP = 0x8914, 1


def is_sealed():
    return os.environ.get(MARKER) == _network_id()


def sealed_command(command):
    """The command line that runs `command` in a new namespace, under the same process id."""
    user = [] if os.geteuid() == 0 else ["--map-root-user"]
    return ["unshare", *user, "--net", sys.executable, "-I", "-S", __file__, *map(str, command)]


def reexec_sealed():
    """Start this program again in a new namespace, unless it is in one. For the first line of a benchmark."""
    if not is_sealed():
        command = sealed_command([sys.executable, *sys.orig_argv[1:]])
        os.execvp(command[0], command)


def sealed(test):
    """Run this test in a pytest process of its own in a new namespace.

    Its fixtures are set up outside too, so start servers in the test's body.
    """
    if is_sealed():
        return test

    @functools.wraps(test)
    def outside(*_, **__):
        name = os.environ["PYTEST_CURRENT_TEST"].rpartition(" ")[0]
        command = sealed_command([sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", name])
        root = Path(__file__).parents[2]
        done = subprocess.run(command, cwd=root, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        assert done.returncode == 0, done.stdout

    return outside


@contextmanager
def sealed_network():
    """Yield a function that turns a command into one that runs in the same sealed namespace each time."""
    if is_sealed():
        yield lambda command: list(map(str, command))
        return
    hold = sealed_command(["sh", "-c", f'echo "${MARKER}"; exec cat'])
    with subprocess.Popen(hold, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as holder:
        network = holder.stdout.readline().strip()
        assert network, "could not make a network namespace"
        user = [] if os.geteuid() == 0 else ["--user", "--preserve-credentials"]
        enter = ["nsenter", f"--target={holder.pid}", *user, "--net", "env", f"{MARKER}={network}"]
        yield lambda command: [*enter, *map(str, command)]


def _network_id():
    return str(Path("/proc/self/ns/net").stat().st_ino)


if __name__ == "__main__":
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    os.execvpe(sys.argv[1], sys.argv[1:], {**os.environ, MARKER: _network_id()})
