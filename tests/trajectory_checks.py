"""The trajectory suite's bits, against a plain forward pass over the text that it shows."""

import json
import math

import pytest
import torch
from support import aptbench, tiny_tokenizer
from trajectories import as_openai_chat, coding_run

from aptbench_callback.config.loading import load_settings
from aptbench_callback.suites.trajectories.suite import TrajectorySuite

STYLES = ("plain", "bos", "sentencepiece")
KINDS = {
    "gold": ("text", "action", "edit"),
    "action": ("action", "edit"),
    "edit": ("edit",),
    "observation": ("observation",),
}


def save_runs(path, runs):
    lines = (json.dumps(as_openai_chat(run) | {"resolved": True}) + "\n" for run in runs)
    path.write_text("".join(lines))
    return path


def shown_windows(source, *flags):
    given = ["--items=none", "--trajectories", source, *flags]
    return aptbench("items", "prompts", *given, "--json").lines


@torch.inference_mode()
def plain_metrics(model, tokenizer, window):
    text = window["prompt"]
    encoded = tokenizer(text, return_offsets_mapping=True)
    tokens = torch.tensor(encoded["input_ids"])
    logprobs = model(tokens[None]).logits[0, :-1].log_softmax(-1).gather(1, tokens[1:, None])
    metrics = {}
    for name, kinds in KINDS.items():
        if spans := [(s["start"], s["end"]) for s in window["spans"] if s["kind"] in kinds]:
            offsets = encoded["offset_mapping"][1:]
            mask = [any(a <= start and end <= b for a, b in spans) for start, end in offsets]
            metrics[f"{name}_bits"] = -logprobs[mask].sum().item() / math.log(2)
            metrics[f"{name}_bytes"] = sum(len(text[a:b].encode()) for a, b in spans)
    return metrics


def assert_trajectory_bits(backend, model, folder, context=512, limit=2):
    """`backend` has `model` loaded. A backend sees only tokens, so one serves every tokenizer."""
    run = coding_run(1)
    accented = run._replace(turns=[t._replace(thought=f"Voilà 好. {t.thought}") for t in run.turns])

    def ask(requests):
        responses = dict(backend.run(requests))
        return [responses[index] for index in range(len(requests))]

    for style in STYLES:
        own = run if style == "sentencepiece" else accented  # which has ASCII alone
        source, tokenizer = save_runs(folder / "runs.jsonl", [own]), tiny_tokenizer(style)
        tokenizer.save_pretrained(folder / style)
        settings = load_settings({"items": "none", "trajectories": [str(source)], "limit": limit})
        records = TrajectorySuite(tokenizer, settings, context).run(ask)
        flags = ["--model", folder / style, f"--max-context={context}", f"--limit={limit}"]
        assert records
        for record, window in zip(records, shown_windows(source, *flags), strict=True):
            expected = plain_metrics(model, tokenizer, window)
            assert record.metrics == pytest.approx(expected, rel=1e-4)
