"""The agent that runs a worker's training processes. It is copied into the user's pod and runs on the Python that it
finds there, so this package uses only the standard library of Python 3.9."""
