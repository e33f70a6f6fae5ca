"""One `vllm serve` process, on a Unix socket that only this user can open."""

import errno
import hashlib
import json
import os
import re
import shlex
import shutil
import socket
import tempfile
import time
import uuid
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any

import platformdirs

from aptbench_callback.backends.runtime import Runtime
from aptbench_callback.backends.vllm.options import EXTENSION, serve_options
from aptbench_callback.base.errors import BackendError
from aptbench_callback.base.files import write_atomically
from aptbench_callback.base.log import logger
from aptbench_callback.base.processes import TetheredProcess, child_environment
from aptbench_callback.config.settings import Settings
from aptbench_callback.weights.model_weights import Weights

_LONGEST_SLEEP_S = 60  # to fall asleep, while training waits
_JSON = {"Content-Type": "application/json"}
# transformers has these in its code and leaves them out of a new config, where vLLM looks for them.
_IMPLIED_BY_TYPE = {"deepseek_v3": {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}}
_LONGEST_SOCKET_FOLDER = 40  # socket paths end at about 100 bytes, and vLLM adds its own here


class VllmServer:
    """Starts with random weights. `swap_weights` brings the real ones."""

    def __init__(
        self,
        weights: Weights,
        settings: Settings,
        runtime: Runtime,
        max_context: int,
        logs: Path,
        progress: Callable[[], None],
    ) -> None:
        options = serve_options(settings, runtime, weights.config, max_context)
        self.max_context, self.timeout_s = max_context, settings.sidecar.timeout_s
        self.replicas = int(options.get("data-parallel-size") or 1)
        self.can_sleep = options.get("enable-sleep-mode") or not runtime.gpus
        self.renew_cache_salt()
        with ExitStack() as stack:
            short_enough = len(tempfile.gettempdir()) <= _LONGEST_SOCKET_FOLDER
            # The route that swaps weights has no key, so this folder's mode of 0700 is its guard.
            private = _folder(stack, None if short_enough else Path("/tmp"))
            many_nodes = int(options.get("nnodes") or 1) > 1
            self.shared_folder = _folder(stack, logs.absolute()) if many_nodes else None
            model = _model_folder(weights, logs.absolute() if many_nodes else None)
            command = [runtime.python, "-m", "vllm.entrypoints.cli.main", "serve", str(model)]
            command += [_flag(name, value) for name, value in options.items()]
            environment = _variables(weights, runtime, self.shared_folder or private)
            if many_nodes:
                _write_node_script(script := logs / "vllm-node.sh", command, environment)
                stack.callback(script.unlink, missing_ok=True)
            else:
                environment |= {"VLLM_HOST_IP": "127.0.0.1"}
                environment |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
            self._socket = str(private / "vllm.sock")
            for name in ("VLLM_RPC_BASE_PATH", "PROMETHEUS_MULTIPROC_DIR"):
                environment[name] = str(private)
            command += ["--uds", self._socket]
            environment = _inherited(runtime) | environment
            self._process = TetheredProcess(command, environment, logs / "vllm.log", piped=False)
            stack.callback(self._process.stop)
            self._wait_until_ready(progress)
            # These are absent under disable_log_stats. Half of two windows always fits.
            metrics = self.metrics()
            self.cache_tokens = _label(metrics, "kv_cache_size_tokens", 2 * max_context)
            self.block_tokens = _label(metrics, "block_size", 256)
            self.close = stack.pop_all().close

    def generate(
        self, tokens: list[int], replica: int, *, queued: bool = False, **sampling: Any
    ) -> Any:
        """A `queued` call may wait long for its turn, so its caller sets the time limit."""
        greedy = {"temperature": 0, "max_tokens": 1, "ignore_eos": True, "detokenize": False}
        body = {"token_ids": tokens, "sampling_params": greedy | sampling, "cache_salt": self._salt}
        pinned = {"X-data-parallel-rank": str(replica)} if self.replicas > 1 else {}
        timeout_s = None if queued else self.timeout_s
        return json.loads(self._call("POST", "/inference/v1/generate", body, timeout_s, pinned))

    def sleep(self) -> None:
        """Returns once the weights and the cache have left the GPUs. Level 2 keeps no copy."""
        self._call("POST", "/sleep?level=2", None, min(_LONGEST_SLEEP_S, self.timeout_s / 2))

    def clear_cache(self) -> None:
        self.renew_cache_salt()  # which also hides what a reset leaves, such as an offloaded cache
        if not self.post("/reset_prefix_cache")["success"]:
            raise BackendError("vLLM kept the prefix cache of the earlier weights.")

    def renew_cache_salt(self) -> None:
        """vLLM hashes the salt with each prefix, so later requests find nothing cached so far."""
        self._salt = uuid.uuid4().hex

    def post(self, route: str, body: Any = None) -> Any:
        return json.loads(self._call("POST", route, body, self.timeout_s) or "null")

    def metrics(self) -> str:
        """In Prometheus's text format."""
        return self._call("GET", "/metrics", None, self.timeout_s)

    def failure(self, what: str) -> BackendError:
        return BackendError(f"vLLM {what}. {self._process.last_errors()}")

    def _call(
        self, method: str, route: str, body: Any, timeout_s: float | None, headers: Any = ()
    ) -> str:
        """On a connection of its own. A pool costs more than that, with hundreds in use."""
        try:
            with closing(HTTPConnection("localhost")) as connection:
                connection.sock = socket.socket(socket.AF_UNIX)
                connection.sock.settimeout(timeout_s)
                connection.sock.connect(self._socket)
                content = None if body is None else json.dumps(body).encode()
                connection.request(method, route, content, _JSON | dict(headers))
                response = connection.getresponse()
                text = response.read().decode()
        except (OSError, HTTPException) as error:
            if getattr(error, "errno", None) in (errno.EMFILE, errno.ENFILE):
                raise BackendError("The sidecar ran out of files. Raise `ulimit -n`.") from error
            raise self.failure(f"stopped answering ({type(error).__name__})") from error
        if response.status >= 500:  # the reply says only that something failed
            raise self.failure("failed")
        if response.status >= 400:
            raise BackendError(f"vLLM answered {route} with HTTP {response.status}: {text[:300]}")
        return text

    def _wait_until_ready(self, progress: Callable[[], None]) -> None:
        advanced = time.monotonic()
        while time.monotonic() < advanced + self.timeout_s:
            if not self._process.alive:
                raise self.failure("ended while starting")
            with suppress(BackendError):
                self._call("GET", "/health", None, 5)
                return self._process.mark()  # no error so far is the cause of a later failure
            if self._process.has_advanced():
                advanced = time.monotonic()
                progress()
            time.sleep(0.3)
        raise self.failure(f"hung for {self.timeout_s:g} s (sidecar.timeout_s) while starting")


def _model_folder(weights: Weights, parent: Path | None) -> Path:
    """The config and the model's own code, named by content: the compile cache's key holds it."""
    config = json.loads(weights.config.to_json_string())
    config |= _IMPLIED_BY_TYPE.get(weights.config.model_type, {})
    files = {file.name: file.read_bytes() for file in sorted(weights.folder.glob("*.py"))}
    files["config.json"] = json.dumps(config, sort_keys=True).encode()
    digest = hashlib.sha256(repr((os.getuid(), files)).encode()).hexdigest()[:16]
    cache = os.environ.get("VLLM_CACHE_ROOT") or platformdirs.user_cache_dir("vllm")
    folder = (parent or Path(cache).expanduser().absolute()) / f"aptbench-model-{digest}"
    for name, content in files.items():
        write_atomically(folder / name, content)  # another job may be reading it
    return folder


def _variables(weights: Weights, runtime: Runtime, folder: Path) -> dict[str, str]:
    """Those that every node needs. `folder` gets the worker's extension."""
    shutil.copyfile(Path(__file__).with_name("worker_extension.py"), folder / f"{EXTENSION}.py")
    return {
        # As if that environment were active: vLLM runs tools from it, such as ninja.
        "PATH": os.pathsep.join([str(Path(runtime.python).parent), os.environ.get("PATH", "")]),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")])),
        "PYTHONSAFEPATH": "1",  # the working folder may hold a checkout named vllm
        "VLLM_SERVER_DEV_MODE": "1",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1",  # by one token at most: see `serve_options`
        "VLLM_MAX_STOP_TOKEN_IDS": str(weights.config.get_text_config().vocab_size),
        "VLLM_RELOAD_MODE": "layerwise",  # the one mode that takes any model, on any device
        "VLLM_ENGINE_READY_TIMEOUT_S": str(24 * 3600),  # `_wait_until_ready` decides that
    }


def _inherited(runtime: Runtime) -> dict[str, str]:
    # Training's allocator settings, such as expandable_segments, can break tensor parallelism.
    unwanted = ("VLLM_API_KEY", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
    environment = {k: v for k, v in child_environment(devices=None).items() if k not in unwanted}
    if not runtime.gpus:
        return {"VLLM_CPU_OMP_THREADS_BIND": "nobind"} | environment
    environment.pop("OMP_NUM_THREADS", None)  # with it, vLLM keeps idle threads spinning
    return environment


def _write_node_script(path: Path, command: list[str], environment: dict[str, str]) -> None:
    line = shlex.join(["env", *(f"{k}={v}" for k, v in environment.items()), *command])
    path.write_text(f'exec {line} --headless --node-rank "$1"\n', encoding="utf-8")
    logger.info(f"vLLM waits for its other nodes. On each, run: sh {path} NODE_RANK")


def _folder(stack: ExitStack, parent: Path | None) -> Path:
    made = tempfile.TemporaryDirectory(prefix="aptbench-", dir=parent, ignore_cleanup_errors=True)
    return Path(stack.enter_context(made))


def _label(metrics: str, name: str, default: int) -> int:
    found = re.search(rf'[{{,]{name}="(\d+)"', metrics)
    return int(found[1]) if found else default


def _flag(name: str, value: Any) -> str:
    if isinstance(value, bool):
        return f"--{name}" if value else f"--no-{name}"
    return f"--{name}={json.dumps(value) if isinstance(value, dict | list) else value}"
