"""One `vllm serve` process, on a Unix socket that only this user can open."""

import json
import os
import re
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import httpx

from aptbench_callback.backends.hf.memory_budget import GB
from aptbench_callback.backends.registry import Runtime
from aptbench_callback.base.errors import BackendError
from aptbench_callback.base.processes import TetheredProcess, child_environment
from aptbench_callback.config.settings import Settings

_LONGEST_SOCKET_FOLDER = 40  # socket paths end at about 100 bytes, and vLLM adds its own here


class VllmServer:
    def __init__(
        self, checkpoint: Path, settings: Settings, runtime: Runtime, window: int, log: Path
    ) -> None:
        short_enough = len(tempfile.gettempdir()) <= _LONGEST_SOCKET_FOLDER
        # The route that swaps weights has no key, so this folder's mode of 0700 is its guard.
        self._folder = tempfile.TemporaryDirectory(
            prefix="aptbench-", dir=None if short_enough else "/tmp", ignore_cleanup_errors=True
        )
        socket = str(Path(self._folder.name, "vllm.sock"))
        self._client = httpx.Client(
            transport=httpx.HTTPTransport(
                uds=socket, limits=httpx.Limits(max_connections=None, keepalive_expiry=1)
            ),
            base_url="http://localhost",
            timeout=settings.sidecar.timeout_s,
            trust_env=False,
        )
        command = [runtime.python, "-m", "vllm.entrypoints.cli.main", "serve", str(checkpoint)]
        command += ["--uds", socket, *serve_flags(settings, runtime, window)]
        environment = _environment(runtime) | {"VLLM_RPC_BASE_PATH": self._folder.name}
        self._process = TetheredProcess(command, environment, log, piped=False)
        try:
            self._wait_until_ready(settings.sidecar.timeout_s)
            # Absent under disable_log_stats. Half of this, one window, always fits.
            size = re.search(r'kv_cache_size_tokens="(\d+)"', self._client.get("/metrics").text)
            self.cache_tokens = int(size[1]) if size else 2 * window
        except BaseException:
            self.close()
            raise

    def post(self, route: str, body: Any = None) -> Any:
        try:
            response = self._client.post(route, json=body)
        except httpx.HTTPError as error:
            raise BackendError(
                f"vLLM stopped answering ({type(error).__name__}). {self._process.last_words()}"
            ) from error
        if response.is_error:
            raise RefusedError(
                f"vLLM answered {route} with HTTP {response.status_code}: {response.text[:300]}"
            )
        return response.json() if response.content else None

    def close(self) -> None:
        self._process.stop()
        self._client.close()
        self._folder.cleanup()

    def _wait_until_ready(self, timeout_s: float) -> None:
        deadline = time.monotonic() + timeout_s
        while time.monotonic() < deadline:
            if not self._process.alive:
                raise BackendError(f"vLLM ended while starting. {self._process.last_words()}")
            with suppress(httpx.TransportError):
                if self._client.get("/health", timeout=5).is_success:
                    return
            time.sleep(0.2)
        raise BackendError(
            f"vLLM did not start in {timeout_s:g} s (sidecar.timeout_s). "
            + self._process.last_words()
        )


class RefusedError(BackendError):
    """The server is there, and answered with an error."""


def serve_flags(settings: Settings, runtime: Runtime, window: int) -> list[str]:
    options: dict[str, Any] = {
        "dtype": runtime.dtype,
        "max-model-len": window,
        "generation-config": "vllm",  # the checkpoint's could add sampling or penalties
        "skip-tokenizer-init": True,
        "enable-scale-out": True,
        "enable-prompt-tokens-details": True,
        "disable-uvicorn-access-log": True,
        "max-logprobs": 32,
        # Bounds the logits of prompt log-probabilities, which vLLM does not budget for.
        "max-num-batched-tokens": 2048,
    }
    if settings.trust_remote_code:
        options["trust-remote-code"] = True
    if runtime.gpus:
        options["tensor-parallel-size"] = runtime.gpus
        options["gpu-memory-utilization"] = settings.sidecar.share or 0.85
    else:
        options |= {"enforce-eager": True, "block-size": 32, "kv-cache-memory-bytes": "1G"}
    if settings.sidecar.memory_gb:  # vLLM's figure is for each GPU
        cache = settings.sidecar.memory_gb * GB / max(1, runtime.gpus)
        options["kv-cache-memory-bytes"] = int(cache)
    for name, value in (settings.sidecar.vllm_args or {}).items():
        options[name.lstrip("-").replace("_", "-")] = value
    return [_flag(name, value) for name, value in options.items() if value is not None]


def _flag(name: str, value: Any) -> str:
    if isinstance(value, bool):
        return f"--{name}" if value else f"--no-{name}"
    return f"--{name}={json.dumps(value) if isinstance(value, dict | list) else value}"


def _environment(runtime: Runtime) -> dict[str, str]:
    environment = child_environment(devices=None)
    environment.pop("VLLM_API_KEY", None)
    if not runtime.gpus:
        environment.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")
    return environment | {
        # As if that environment were active: vLLM runs tools from it, such as ninja.
        "PATH": os.pathsep.join([str(Path(runtime.python).parent), environment.get("PATH", "")]),
        "VLLM_SERVER_DEV_MODE": "1",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
    }
