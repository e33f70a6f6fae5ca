"""Starts sidecars without importing torch anew for each, which takes most of a short test's time.

`serve FD` imports once, and forks for each client. `SOCKET` alone is a client: its fork gets
its streams, folder and variables, and ends with it.
"""

import gc
import json
import os
import runpy
import signal
import socket
import sys
import threading
import traceback


def serve(listener):
    gc.disable()
    import transformers.models.llama.modeling_llama  # noqa: F401

    import aptbench_callback.backends.hf.backend
    import aptbench_callback.sidecar.worker  # noqa: F401

    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        client, _ = listener.accept()
        message, streams, *_ = socket.recv_fds(client, 1 << 20, 3)
        if not os.fork():
            become_a_sidecar(client, streams, *json.loads(message))
        client.close()
        for stream in streams:
            os.close(stream)


def become_a_sidecar(client, streams, folder, variables):
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(variables)
    threading.Thread(target=lambda: (client.recv(1), os._exit(0)), daemon=True).start()
    try:
        runpy.run_module("aptbench_callback.sidecar", run_name="__main__")
    except BaseException:
        traceback.print_exc()
    os._exit(0)


if sys.argv[1] == "serve":
    serve(socket.socket(fileno=int(sys.argv[2])))
with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as server:
    server.connect(sys.argv[1])
    socket.send_fds(server, [json.dumps([os.getcwd(), dict(os.environ)]).encode()], [0, 1, 2])  # noqa: PTH109
    server.recv(1)
