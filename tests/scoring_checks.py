"""Checks that both backends must pass."""

import math
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import FEW_ITEMS, SMOLLM, aptbench, flags, json_lines, outside, tiny_tokenizer

from aptbench_callback.items.item_sets import open_items
from aptbench_callback.items.tasks import render, render_without_options
from aptbench_callback.suites.aptbench.answers import split_options

STYLES = ["plain", "bos", "sentencepiece"]


def continuation_ids(style, text):
    """By switching the dummy prefix off, which is not how the product does it."""
    from tokenizers import Tokenizer, pre_tokenizers

    pieces = Tokenizer.from_str(tiny_tokenizer(style).backend_tokenizer.to_str())
    if style == "sentencepiece":
        pieces.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never")
    return pieces.encode(text, add_special_tokens=False).ids


@torch.no_grad()
def plain_bits(model, style, prompt, text):
    before, after = tiny_tokenizer(style).encode(prompt), continuation_ids(style, text)
    logprobs = model(torch.tensor([before + after])).logits[0].log_softmax(-1)
    return -sum(logprobs[len(before) - 1 + i, t].item() for i, t in enumerate(after)) / math.log(2)


def assert_likelihoods_match_a_plain_pass(records, model, style):
    """`records` are of the built-in items, with `rank_options` on."""
    items = open_items("builtin", None)
    tasks = {task.name: task for task in items.tasks}
    assert {record["task"] for record in records} == tasks.keys()
    for record in records:
        task, metrics = tasks[record["task"]], record["metrics"]
        template, item = items.template(task), items.rows(task)[record["row"]]
        prompt = render(template, item, record["shots"])
        text = item.gold + ("\n" if task.answer == "command" else "]")
        if task.answer == "letter":
            options = {k: f" {v}\n" for k, v in split_options(item.values["CHOICES"]).items()}
            odds = {letter: 2 ** -plain_bits(model, style, prompt, letter) for letter in options}
            assert metrics["gold_prob"] == pytest.approx(
                odds[item.gold] / sum(odds.values()), abs=1e-3
            )
            prompt, text = render_without_options(template, item), options[item.gold]
            rates = {k: plain_bits(model, style, prompt, v) / len(v) for k, v in options.items()}
            assert metrics["rank_correct"] == (min(rates, key=rates.get) == item.gold)
        assert metrics["gold_bits"] == pytest.approx(
            plain_bits(model, style, prompt, text), abs=0.01
        )
        assert metrics["gold_bytes"] == len(text.encode())


def assert_reference_predictions(run, *backend):
    """Eight rows, or all 64 with APTBENCH_TEST_ALL_ROWS=1."""
    count = 64 if os.environ.get("APTBENCH_TEST_ALL_ROWS") else 8
    expected = json_lines(outside("reference/smollm2_135m_action.jsonl").read_text())[:count]
    items = ["--items", outside("aptbench"), "--tasks=env_setup/action", f"--rows=0:{count}"]
    settings = ["--protocol=official", "--dtype=float32", "--output-dir", run, "--json"]
    [result] = aptbench("eval", SMOLLM, *items, *settings, *backend).lines
    found = [(item["row"], item["prediction"], item["correct"]) for item in result["items"]]
    assert found == [(item["row"], item["prediction"], item["correct"]) for item in expected]
    return result


def assert_is_of_the_mean(result, checkpoints, scratch):
    folder = shutil.copytree(checkpoints[-1], scratch / "mean", dirs_exist_ok=True)
    saved = [load_file(checkpoint / "model.safetensors") for checkpoint in checkpoints]
    weights = {
        name: torch.stack([own[name].double() for own in saved]).mean(0).float()
        for name in saved[0]
    }
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    shutil.rmtree(scratch / "scored", ignore_errors=True)
    [expected] = aptbench(
        "eval", folder, *flags(FEW_ITEMS), "--output-dir", scratch / "scored", "--json"
    ).lines
    wanted = {f"merged/{k}": v for k, v in expected["scores"].items() if "unreadable" not in k}
    assert {k: v for k, v in result["scores"].items() if "merged/" in k} == pytest.approx(
        wanted, abs=1e-4
    )
    assert result["scores"]["overall_bpb"] != pytest.approx(wanted["merged/overall_bpb"], abs=1e-3)
    return weights
