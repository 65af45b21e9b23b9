import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support.waiting import eventually
from tests.training.rig import ENVIRONMENT, Trial

FORKS = Path(__file__).with_name("forks.py")


@pytest.fixture(scope="session")
def python():
    """A command that runs a script or `-m module` as Python would, with torch already imported."""
    with tempfile.TemporaryDirectory() as folder:
        address = Path(folder, "forks")
        command = ["setpriv", "--pdeathsig=KILL", sys.executable, FORKS, "serve", address]
        server = subprocess.Popen(command, env=os.environ | ENVIRONMENT, start_new_session=True)
        eventually(lambda: address.exists() or server.poll() is not None, timeout=240)
        assert server.poll() is None
        yield [sys.executable, "-S", str(FORKS), "run", str(address)]
        os.killpg(server.pid, signal.SIGKILL)
        server.wait()


@pytest.fixture(scope="session")
def undisturbed(python, tmp_path_factory):
    """One process, alone."""
    return Trial(python, tmp_path_factory.mktemp("undisturbed"), steps=130).complete()
