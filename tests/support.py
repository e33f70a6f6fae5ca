"""Outside data, tiny models, and ways to run the product as a user does."""

import json
import os
import subprocess
import sys
import threading
import time
from contextlib import redirect_stderr, redirect_stdout
from functools import cache
from io import StringIO
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest

ROOT = Path(__file__).parents[1]
SMOLLM = "HuggingFaceTB/SmolLM2-135M"
# One task for each ability, so that an evaluation takes a moment.
FEW_ITEMS = {"items": "builtin", "tasks": ["terminal"], "limit": 2}


def missing(what):
    if os.environ.get("CI"):
        pytest.fail(f"{what} is missing")
    pytest.skip(f"{what} is missing")


def outside(name):
    """APTBench's own files and reference values, which are not ours to commit."""
    path = Path(os.environ.get("APTBENCH_TEST_DATA", ROOT.parent / "shared"), name)
    if not path.exists():
        missing(f"{path} (set APTBENCH_TEST_DATA)")
    return path


def json_lines(text):
    return [json.loads(line) for line in text.split("\n") if line]


class Outcome(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def lines(self):
        assert self.code == 0, self.err
        return json_lines(self.out)


def aptbench(*arguments):
    """The command line, in this process, which spares each test the import of torch."""
    from aptbench_callback.cli.app import main

    out, err = StringIO(), StringIO()
    argv = mock.patch.object(sys, "argv", ["aptbench", *map(str, arguments)])
    with argv, redirect_stdout(out), redirect_stderr(err), pytest.raises(SystemExit) as ended:
        main()
    return Outcome(ended.value.code, out.getvalue(), err.getvalue())


def flags(settings):
    text = {k: ",".join(v) if isinstance(v, list) else v for k, v in settings.items()}
    return [f"--{name.replace('_', '-')}={value}" for name, value in text.items()]


def show(run):
    return aptbench("show", run, "--json").lines


def statuses(run):
    return {line["step"]: line["status"] for line in show(run)}


def assert_same_records(first, second, bits=0.01):
    assert first["fingerprint"] == second["fingerprint"]
    assert first["items"]
    for a, b in zip(first["items"], second["items"], strict=True):
        exact = ("task", "row", "prompt_hash", "prediction", "correct", "skipped", "gold_bytes")
        assert [a[key] for key in exact] == [b[key] for key in exact]
        plain = [{k: v for k, v in own["metrics"].items() if "merged/" not in k} for own in (a, b)]
        assert plain[0] == pytest.approx(plain[1], abs=bits)


def launch(script, *arguments, ranks=1, environment=None):
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [sys.executable, *([*torchrun, f"--nproc-per-node={ranks}"] if ranks > 1 else [])]
    done = subprocess.run(
        [*command, ROOT / script, *map(str, arguments)],
        env=os.environ | (environment or {}),
        capture_output=True,
        text=True,
        timeout=560,
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-6000:]
    return done.stdout + done.stderr


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)
    return found


def corpus():
    files = sorted((ROOT / "items/builtin").glob("*/*.txt"))
    return "\n".join(file.read_text(encoding="utf-8") for file in files)


@cache
def tiny_tokenizer(style="plain"):
    """`plain` is byte-level; `bos` adds a BOS; `sentencepiece` has a dummy prefix as well."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
    from transformers import PreTrainedTokenizerFast

    pieces = Tokenizer(models.BPE(unk_token="<unk>"))
    if style == "sentencepiece":
        pieces.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        pieces.decoder = decoders.Metaspace(prepend_scheme="first")
        alphabet = ["\n", *map(chr, range(33, 127))]
    else:
        pieces.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        pieces.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=512,
        special_tokens=["<unk>", "<s>", "</s>"],
        initial_alphabet=alphabet,
        show_progress=False,
    )
    pieces.train_from_iterator(corpus().split("\n"), trainer)
    if style != "plain":
        pieces.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return PreTrainedTokenizerFast(
        tokenizer_object=pieces, unk_token="<unk>", bos_token="<s>", eos_token="</s>"
    )


def tiny_model(kind="llama", seed=0, **changes):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {
        "vocab_size": 512,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "max_position_embeddings": 512,
        "initializer_range": 0.2,  # far from uniform, so that a wrong weight shows in the scores
        "tie_word_embeddings": True,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "pad_token_id": None,
    }
    torch.manual_seed(seed)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **sizes | changes))


def save_checkpoint(folder, model=None, style="plain"):
    (model or tiny_model()).save_pretrained(folder)
    tiny_tokenizer(style).save_pretrained(folder)
    return folder


def tiny_dataset(length=32):
    import torch

    tokens = torch.tensor(tiny_tokenizer()(corpus())["input_ids"])
    blocks = tokens[: len(tokens) // length * length].view(-1, length)
    return [{"input_ids": block, "labels": block} for block in blocks]


def tiny_trainer(folder, callbacks, *, steps=4, model=None, **arguments):
    from transformers import Trainer, TrainingArguments, default_data_collator

    defaults = {
        "per_device_train_batch_size": 2,
        "learning_rate": 1e-2,
        "optim": "adamw_torch",
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
    }
    return Trainer(
        args=TrainingArguments(output_dir=str(folder), max_steps=steps, **defaults | arguments),
        model=model or tiny_model(attention_dropout=0.1),
        train_dataset=tiny_dataset(),
        eval_dataset=tiny_dataset()[:2],
        data_collator=default_data_collator,
        processing_class=tiny_tokenizer(),
        callbacks=callbacks,
    )


def at_step(step, action):
    """A callback that calls `action(model, control)` when that step ends."""
    from transformers import TrainerCallback

    class AtStep(TrainerCallback):
        def on_step_end(self, args, state, control, model, **kwargs):
            if state.global_step == step:
                action(model, control)

    return AtStep()


def is_writing():
    """Whether this process is still writing a snapshot."""
    return any(thread.name == "aptbench-writer" for thread in threading.enumerate())


def descendants(marker, pid=None):
    """The live processes below ours, or below `pid`, whose command holds `marker`."""
    import psutil

    found = []
    for process in psutil.Process(pid).children(recursive=True):
        try:
            command = " ".join(process.cmdline())
        except psutil.Error:
            continue
        if marker in command and "tether.py" not in command:
            found.append(process)
    return found


def sidecars(pid=None):
    """The processes that a supervisor has started: sidecars, or the fork server's clients."""
    from aptbench_callback.sidecar import supervisor

    return descendants(" ".join(supervisor.COMMAND), pid)


def is_alive(process):
    import psutil

    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
