"""Starts Python scripts in real processes that have torch imported already, which saves seconds on each.

python forks.py serve SOCKET              imports, then forks once for each caller
python -S forks.py run SOCKET ARGS...     stands in for `python ARGS...`; each of the two dies with the other
"""

import atexit
import json
import os
import runpy
import signal
import socket
import sys
import threading
import traceback


def run(path, argv):
    caller = socket.socket(socket.AF_UNIX)
    caller.connect(path)
    socket.send_fds(caller, [b"!"], [1, 2])
    caller.sendall(json.dumps([argv, os.getcwd(), dict(os.environ)]).encode() + b"\n")  # noqa: PTH109
    if code := caller.recv(1):
        sys.exit(code[0])
    os.kill(os.getpid(), signal.SIGKILL)


def serve(path):
    import gc

    import peft  # noqa: F401
    import torch
    import torch.distributed.pipelining
    import transformers.models.llama.modeling_llama  # noqa: F401

    import oarlock_workers.training.recipes.train  # noqa: F401
    from oarlock_workers.training.startup import warm_up_sharding

    warm_up_sharding()
    gc.collect()
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    server = socket.create_server(f"{path}.new", family=socket.AF_UNIX)
    os.rename(f"{path}.new", path)  # noqa: PTH104
    while True:
        caller, _ = server.accept()
        if os.fork() == 0:
            server.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            torch.seed()
            _become(caller)
        caller.close()


def _become(caller):
    for target, descriptor in enumerate(socket.recv_fds(caller, 1, 2)[1], 1):
        os.dup2(descriptor, target)
        os.close(descriptor)
    argv, folder, environment = json.loads(caller.makefile().readline())
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    threading.Thread(target=lambda: (caller.recv(1), os.kill(os.getpid(), signal.SIGKILL)), daemon=True).start()
    code = 0
    try:
        sys.argv = argv[1:] if argv[0] == "-m" else argv
        (runpy.run_module if argv[0] == "-m" else runpy.run_path)(sys.argv[0], run_name="__main__")
    except SystemExit as ending:
        if isinstance(ending.code, str):
            print(ending.code, file=sys.stderr)
        code = 1 if isinstance(ending.code, str) else ending.code or 0
    except BaseException:
        traceback.print_exc()
        code = 1
    threading._shutdown()
    atexit._run_exitfuncs()
    sys.stdout.flush()
    caller.send(bytes([code]))
    os._exit(code)


if __name__ == "__main__":
    serve(sys.argv[2]) if sys.argv[1] == "serve" else run(sys.argv[2], sys.argv[3:])
