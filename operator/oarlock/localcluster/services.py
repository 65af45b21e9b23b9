"""`python -m oarlock.localcluster.services FOLDER` runs a cluster's volume provisioner and Hugging Face endpoint."""

import sys
from functools import partial
from pathlib import Path
from threading import Thread

from aiohttp import web

from oarlock.localcluster import hub, network, volumes
from oarlock.localcluster.control_plane import api_client

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    api = api_client(folder / "pki/admin.kubeconfig")
    for path, handler in ((volumes.CLAIMS, volumes.provision), (volumes.VOLUMES, volumes.reclaim)):
        Thread(target=volumes.follow, args=(api, path, partial(handler, api, folder / "volumes")), daemon=True).start()
    web.run_app(hub.application(folder / "models"), host=network.CONTROL_ADDRESS, port=network.HUB_PORT)
