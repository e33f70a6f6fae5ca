"""Local tasks for lm-evaluation-harness, and what its own command makes of them."""

import json
import random
import runpy
import sys
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path
from unittest import mock

import pytest
import torch
import yaml
from support import corpus, missing, save_checkpoint, tiny_tokenizer
from vllm_checks import ask

from aptbench_callback.config.loading import load_settings
from aptbench_callback.suites.lm_eval.suite import HarnessSuite

WINDOW = 96
WORDS = sorted({word for word in corpus().split() if word.isalpha() and word.isascii()})
CHOICE = {
    "output_type": "multiple_choice",
    "doc_to_text": "Q: {{text}}\nA:",
    "doc_to_choice": "choices",
    "doc_to_target": "label",
}
PERPLEXITY = {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"}
GENERATION = {"output_type": "generate_until", "doc_to_text": "text", "doc_to_target": "answer"}


def require_harness():
    try:
        import lm_eval  # noqa: F401
    except ImportError:
        missing("lm-eval")


def words(draw, least, most):
    return " ".join(draw.choices(WORDS, k=draw.randint(least, most)))


def choice_rows(count, seed=0, choices=3):
    draw = random.Random(seed)
    return [
        {
            "text": words(draw, 2, 9),
            "choices": [words(draw, 1, 2) for _ in range(choices)],
            "label": draw.randrange(choices),
        }
        for _ in range(count)
    ]


def text_rows(count, seed=0):
    draw = random.Random(seed)
    return [{"text": words(draw, 5, 70)} for _ in range(count)]


def write_task(folder, name, rows, metrics=(), **config):
    folder.mkdir(parents=True, exist_ok=True)
    (data := folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    source = {"data_files": {"test": str(data)}, "cache_dir": str(folder / "cache")}
    whole = {"task": name, "dataset_path": "json", "dataset_kwargs": source, "test_split": "test"}
    if metrics:
        whole["metric_list"] = [m if isinstance(m, dict) else {"metric": m} for m in metrics]
    text = yaml.safe_dump(whole | config).replace("'!function ", "!function '")
    (path := folder / f"{name}.yaml").write_text(text)
    return str(path)


def write_tasks(folder, model, style="plain", window=WINDOW):
    """One of each kind. Half of the answers are the model's own, so that no metric is just zero."""
    tokenizer, draw = tiny_tokenizer(style), random.Random(1)

    def own_answer(text, count):
        tokens = torch.tensor([tokenizer.encode(text)])
        found = model.eval().generate(tokens, max_new_tokens=count, do_sample=False)
        whole = tokenizer.decode(found[0], skip_special_tokens=True)
        return whole.removeprefix(text)

    texts = [words(draw, 2, 6) for _ in range(12)]
    written = [{"text": t, "answer": own_answer(t, 6).split("e")[0]} for t in texts[:3]]
    written += [
        {"text": words(draw, window // 2, window // 2), "answer": "no"},
        {"text": texts[3], "answer": "no"},
    ]
    continued = [
        {"text": text, "answer": own_answer(text, 1 + row % 3) + " the" * (row % 4 == 0)}
        for row, text in enumerate(texts)
    ]
    read = [*text_rows(3), {"text": words(draw, window, window)}]  # several windows long
    filters = [
        {"name": "whole", "filter": [{"function": "take_first"}]},
        {
            "name": "word",
            "filter": [{"function": "regex", "regex_pattern": r"\w+"}, {"function": "take_first"}],
        },
    ]
    choice_metrics = ["acc", "acc_norm", "acc_mutual_info", "f1", "brier_score"]
    return [
        write_task(
            folder, "choice", choice_rows(8, choices=2), choice_metrics, **CHOICE, num_fewshot=2
        ),
        write_task(
            folder,
            "write",
            written,
            ["exact_match", "chrf"],
            **GENERATION,
            generation_kwargs={"until": ["e"], "max_gen_toks": 6},
            filter_list=filters,
        ),
        write_task(folder, "read", read, **PERPLEXITY),
        write_task(folder, "last", continued, **GENERATION | {"output_type": "loglikelihood"}),
    ]


def command_results(checkpoint, tasks, folder, *flags):
    """`python -m lm_eval`, in this process, which spares it the import of torch."""
    model = f"pretrained={checkpoint},dtype=float32"
    argv = ["lm_eval", "--model", "hf", "--model_args", model, "--device", "cpu", *flags]
    argv += ["--tasks", ",".join(tasks), "--output_path", str(folder), "--log_samples"]
    with (
        mock.patch.object(sys, "argv", argv),
        mock.patch("lm_eval.api.metrics.bootstrap_stderr", return_value=0.0),  # 100,000 rounds
        mock.patch("lm_eval.evaluator.add_env_info"),
        without_builtin_tasks(),
        redirect_stdout(StringIO()),
    ):
        runpy.run_module("lm_eval", run_name="__main__")
    [file] = folder.rglob("results*.json")
    scores = {
        f"lm_eval/{task}:{label.removesuffix(',none')}": value
        for task, own in json.loads(file.read_text())["results"].items()
        for label, value in own.items()
        if "," in label and "_stderr" not in label
    }
    outputs = [
        json.loads(line)["resps"][0][0]
        for file in folder.rglob("samples_write*")
        for line in file.read_text().split("\n")
        if '"filter": "whole"' in line
    ]
    return scores, outputs


def without_builtin_tasks(but=()):
    """Reading the harness's own 14,000 task files takes seconds."""
    from lm_eval import tasks
    from lm_eval.tasks.manager import TaskIndex

    build, own = TaskIndex.build, Path(tasks.__file__).parent
    kept = [own / name for name in but]
    return mock.patch.object(
        TaskIndex, "build", lambda _, paths: build([*kept, *(p for p in paths if p != own)])
    )


def assert_equal_to_the_command(scores, records, checkpoint, tasks, folder):
    expected, outputs = command_results(checkpoint, tasks, folder)
    assert len(expected) == 14
    assert scores == pytest.approx(expected, rel=1e-4)
    assert [r["output"] for r in records if r["task"] == "lm_eval/write"] == outputs
    assert 0 < scores["lm_eval/last:acc"] < 1 and 0 < scores["lm_eval/write:exact_match,whole"] < 1


def assert_harness_metrics(backend, model, folder):
    """The backend holds this model, and was opened with `lm_eval_tasks` and the whole window."""
    require_harness()
    window = model.config.max_position_embeddings
    tasks = write_tasks(folder / "tasks", model, window=window)
    suite = HarnessSuite(tiny_tokenizer(), load_settings({"lm_eval_tasks": tasks}), window)
    records = suite.run(lambda requests: ask(backend, requests))
    scores = {name: score.value for name, score in suite.scores(records).items()}
    checkpoint, records = save_checkpoint(folder / "saved", model), map(dict, records)
    assert_equal_to_the_command(scores, records, checkpoint, tasks, folder / "command")
