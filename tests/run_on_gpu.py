"""`make test-gpu`: the GPU tests, the pause and the benchmark, in this environment."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).absolute().parents[1]
NEEDED = ("aptbench_callback", "torch", "transformers", "pytest", "pytest_timeout", "hypothesis")
# The tasks that the benchmark times, and built-in ones with the same kind of answer.
STAND_INS = {
    "terminal/command": "env_setup/action",
    "terminal/error": "env_setup/error",
    "research/answer": "deepresearch/summ_ans_en",
}


def require_a_gpu():
    if absent := [name for name in NEEDED if not find_spec(name)]:
        raise SystemExit(
            f"{sys.executable} lacks {', '.join(absent)}. Activate the environment that you train "
            "in, or name it with PYTHON=, and run `pip install -e . pytest pytest-timeout "
            "hypothesis` there."
        )
    import torch

    if not torch.cuda.is_available():
        cause = "finds none" if torch.version.cuda or torch.version.hip else "is a CPU build"
        raise SystemExit(
            f"No GPU, so nothing was checked: torch {torch.__version__} in {sys.executable} "
            f"{cause}. Run this on a machine with a GPU, in the environment that you train in."
        )
    print(f"torch {torch.__version__} on {torch.cuda.device_count()} GPUs, from {sys.executable}")


def stand_in_model(folder):
    """Random weights, in the layers of SmolLM2-135M."""
    from support import save_checkpoint, tiny_model

    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
    sizes |= {"num_attention_heads": 9, "num_key_value_heads": 3, "max_position_embeddings": 8192}
    return save_checkpoint(folder, tiny_model(initializer_range=0.02, **sizes))


def stand_in_items(folder):
    manifest = shutil.copytree(ROOT / "items/builtin", folder) / "tasks.yaml"
    text = manifest.read_text(encoding="utf-8")
    for own, official in STAND_INS.items():
        text = text.replace(f"name: {own}", f"name: {official}")
    manifest.write_text(text, encoding="utf-8")
    return folder


def stages(given, scratch):
    """Each one's name, and its arguments to Python."""
    from gpu_machine import GPUS, LEFT_OUT, VLLM_PYTHON

    files = [ROOT / "tests/test_gpu.py", ROOT / "tests/backends/test_vllm_gpu.py"]
    yield "tests", ["-m", "pytest", "-v", "-m", "gpu", *files]
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    pause = [*torchrun, f"--nproc-per-node={min(2, GPUS)}", ROOT / "benchmarks/pause.py"]
    for layout in ["fsdp2"] if "deepspeed" in LEFT_OUT else ["fsdp2", "zero3"]:
        yield f"pause under {layout}", [*pause, f"--layout={layout}"]
    speed = [ROOT / "benchmarks/speed.py", "--dtype=bfloat16"]
    speed += ["--model", given.model or stand_in_model(scratch / "model")]
    speed += ["--items", given.items or stand_in_items(scratch / "items")]
    speed += ["--vllm-python", VLLM_PYTHON] if VLLM_PYTHON else []
    yield "benchmark", speed + ["--only-ours"] * ("lm-eval" in LEFT_OUT)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vllm-python", help="the interpreter of another environment with vLLM")
    parser.add_argument("--model", help="for the benchmark; default: random weights")
    parser.add_argument("--items", help="official, or an APTBench checkout; default: built-in ones")
    given = parser.parse_args()
    if given.items and not given.model:
        parser.error("--items needs --model: real prompts do not fit with the stand-in tokenizer")
    if given.vllm_python:
        if not (python := shutil.which(Path(given.vllm_python).expanduser())):
            parser.error(f"--vllm-python: {given.vllm_python} is not a program")
        os.environ["APTBENCH_TEST_VLLM_PYTHON"] = str(Path(python).absolute())
    require_a_gpu()
    # DeepSpeed looks for ninja there.
    os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    from gpu_machine import LEFT_OUT

    codes = {}
    with tempfile.TemporaryDirectory() as scratch:
        for name, arguments in stages(given, Path(scratch)):
            print(f"\n== {name}", flush=True)
            codes[name] = subprocess.run([sys.executable, *arguments]).returncode
    print("\n== summary")
    for name, code in codes.items():
        print(f"{'FAILED' if code else 'ok'}: {name}")
    for why in LEFT_OUT.values():
        print(f"left out: {why}")
    if not given.items:
        print("left out: the benchmark on APTBench's items, which takes --model and --items.")
        print("Its figures above are for a few short built-in prompts, and do not size a sidecar.")
    sys.exit(any(codes.values()))


if __name__ == "__main__":
    main()
