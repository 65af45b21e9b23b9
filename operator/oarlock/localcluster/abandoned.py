"""`python -m oarlock.localcluster.abandoned FOLDER ID` removes a cluster whose owner has died."""

import sys
from pathlib import Path

from oarlock.localcluster.state import State

if __name__ == "__main__":
    state = State.load(Path(sys.argv[1]))
    if state and state.id == sys.argv[2]:  # else a newer cluster has the folder by now
        state.remove()
