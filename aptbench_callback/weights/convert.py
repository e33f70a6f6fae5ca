"""Runs a trainer's own converter: without a shell, under a time limit, with its output logged."""

import re
import shlex
import shutil
import time
from pathlib import Path

from aptbench_callback.base.errors import EvaluationError, UsageError
from aptbench_callback.base.log import logger
from aptbench_callback.base.processes import TetheredProcess, child_environment
from aptbench_callback.config.settings import SidecarSettings

_PLACEHOLDER = re.compile(r"\{(checkpoint|output)\}")
_SHELL_SIGNS = {"&&", "||", "|", ";", "&", "<", ">", ">>", "2>", "2>&1"}
_ENDING = re.compile(rb"The process ended with ([^.\n]+)\.\n")


class Converter:
    def __init__(self, command: str, sidecar: SidecarSettings, logs: Path) -> None:
        self.command, self._sidecar, self._log = command, sidecar, logs / "convert.log"
        try:
            self._words = words = shlex.split(command)
        except ValueError as error:
            raise UsageError(f"--convert cannot be split into words: {error}.") from error
        if set(_PLACEHOLDER.findall(command)) != {"checkpoint", "output"}:
            raise UsageError(
                "--convert needs both placeholders, as in 'COMMAND {checkpoint} {output}'."
            )
        if signs := _SHELL_SIGNS.intersection(words):
            raise UsageError(
                f"--convert runs without a shell, so {min(signs)} has no meaning. "
                "Put the commands in a script, and name that."
            )
        if not (_PLACEHOLDER.search(words[0]) or shutil.which(words[0])):
            raise UsageError(f"--convert: {words[0]} is no program that can be run from here.")

    def run(self, checkpoint: Path, output: Path) -> None:
        """Empties `output` first."""
        if "convert_nanotron_to_hf" in self.command and _has_interleaved_rope(checkpoint):
            raise EvaluationError(
                f"{checkpoint} has rope_interleaved: true. nanotron's converter does not reorder "
                "Q and K for that, so the scores would be wrong. Give a converter that does."
            )
        paths = {"checkpoint": str(checkpoint), "output": str(output.absolute())}
        command = [_PLACEHOLDER.sub(lambda found: paths[found[1]], word) for word in self._words]
        shutil.rmtree(output, ignore_errors=True)
        output.mkdir(parents=True)
        self._log.parent.mkdir(parents=True, exist_ok=True)
        with self._log.open("ab") as log:
            log.write(f"\n$ {shlex.join(command)}\n".encode(errors="replace"))
            start = log.tell()
        logger.info(f"Converting {checkpoint}. The converter's log is {self._log}.")
        devices, limit_s = self._sidecar.devices, self._sidecar.timeout_s
        environment = child_environment([str(device) for device in devices] if devices else None)
        deadline = time.monotonic() + limit_s
        process = TetheredProcess(command, environment, self._log, piped=False)
        try:
            while process.alive:
                if time.monotonic() > deadline:
                    raise EvaluationError(
                        f"The converter had not finished {checkpoint} after {limit_s:g} s "
                        f"(sidecar.timeout_s). See {self._log}."
                    )
                time.sleep(0.05)
        finally:
            process.stop()
        with self._log.open("rb") as log:
            log.seek(max(start, self._log.stat().st_size - 4096))
            endings = _ENDING.findall(log.read())
        if endings[-1:] != [b"exit code 0"]:
            raise EvaluationError(f"The converter failed on {checkpoint}. {process.last_words()}")


def _has_interleaved_rope(checkpoint: Path) -> bool:
    config = checkpoint / "model_config.json"
    return config.is_file() and bool(re.search(rb'"rope_interleaved":\s*true', config.read_bytes()))
