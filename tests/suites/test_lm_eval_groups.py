"""Groups of lm-evaluation-harness: the figure is the harness's, and the items weigh the same."""

import json
import math
import random
from statistics import fmean

import pytest
import yaml
from harness_checks import GENERATION, WINDOW, require_harness, without_builtin_tasks
from support import tiny_tokenizer

from aptbench_callback.backends.base import Response
from aptbench_callback.config.loading import load_settings
from aptbench_callback.suites.lm_eval.suite import HarnessSuite
from aptbench_callback.suites.registry import key_info

METRICS = ["acc", "exact_match", "reward"]
FILTERS = {
    "none": [{"function": "take_first"}],
    "strict": [{"function": "regex", "regex_pattern": "^never$"}, {"function": "take_first"}],
}
# A row holds its own metrics for each filter, so they are the same whatever the model writes.
CODE = """
import json, datasets
def rows(values, **_):
    rows = [{"text": f"Row {n}", "answer": "a", "values": v} for n, v in enumerate(values)]
    return {"test": datasets.Dataset.from_list(rows)}
def results(doc, answers):
    return json.loads(doc["values"])["strict" if answers[0] == "[invalid]" else "none"]
"""


@pytest.fixture(autouse=True)
def harness():
    require_harness()
    with without_builtin_tasks():
        yield


def write_task(folder, name, rows, metrics, filters=("none",)):
    config = GENERATION | {
        "task": name,
        "test_split": "test",
        "custom_dataset": "!function own.rows",
        "dataset_kwargs": {"values": [json.dumps(row) for row in rows]},
        "process_results": "!function own.results",
        "generation_kwargs": {"max_gen_toks": 1, "until": ["\n"]},
        "filter_list": [{"name": name, "filter": FILTERS[name]} for name in filters],
        "metric_list": [
            {"metric": metric, "aggregation": "mean", "higher_is_better": True}
            for metric in metrics
        ],
    }
    (folder / "own.py").write_text(CODE)
    text = yaml.safe_dump(config).replace("'!function ", "!function '")
    (folder / f"{name}.yaml").write_text(text)
    return name


def write_group(folder, name, members, averages):
    config = {"group": name, "task": members, "aggregate_metric_list": averages}
    (folder / f"{name}.yaml").write_text(yaml.safe_dump(config))
    return name


def random_task(draw, folder, name):
    metrics = draw.sample(METRICS, draw.randint(1, 3))

    def values(lacks):
        return {
            metric: draw.uniform(-1, 5) if metric == "reward" else draw.randint(0, 1)
            for metric in metrics
            if metric not in lacks
        }

    gaps = draw.choice([[[]], [[], metrics], [[], [], metrics[:1]]])  # none, whole rows, a metric
    lacking = [[], *draw.choices(gaps, k=draw.randint(1, 8))]
    draw.shuffle(lacking)
    rows = [{name: values(lacks) for name in FILTERS} for lacks in lacking]
    if "reward" in metrics and draw.random() < 0.1:
        rows[0]["none"]["reward"] = math.inf
    return write_task(folder, name, rows, metrics, draw.sample([*FILTERS], draw.randint(1, 2)))


def random_group(draw, folder, name, depth=2):
    members = [
        random_group(draw, folder, f"{name}{n}", depth - 1)
        if depth and draw.random() < 0.3
        else random_task(draw, folder, f"{name}{n}")
        for n in range(draw.randint(1, 3))
    ]
    averages = [
        {
            "metric": draw.choice(METRICS),
            "weight_by_size": draw.random() < 0.6,
            "filter_list": draw.choice([None, None, None, "none", ["strict"], [*FILTERS], []]),
        }
        for _ in range(draw.randint(0, 4))
    ]
    return write_group(folder, name, members, averages or None)


def suite_for(folder, group):
    settings = load_settings({"items": "none", "lm_eval_tasks": [str(folder / f"{group}.yaml")]})
    return HarnessSuite(tiny_tokenizer(), settings, WINDOW)


def answered(suite):
    records = suite.run(lambda requests: [Response([70], []) for _ in requests])
    return suite.scores(records), records, suite.warnings


def ours(folder, group):
    return answered(suite_for(folder, group))


def theirs(folder, group):
    from lm_eval.evaluator import evaluate
    from lm_eval.models.dummy import DummyLM
    from lm_eval.tasks import TaskManager

    tasks = TaskManager(include_path=folder, include_defaults=False).load([group])
    results = evaluate(DummyLM(), tasks, bootstrap_iters=0, log_samples=False)["results"]
    return {
        f"{name}:{label.removesuffix(',none')}": value
        for name, own in results.items()
        for label, value in own.items()
        if "," in label and "_stderr" not in label and math.isfinite(value)
    }


def from_items(name, score, records):
    """As intervals, `compare` and stop rules read a key. None if it has no items."""
    keys = [key_info(part) for part in score.parts or [name]]
    parts = [
        [r.metrics[key.metric] for r in records if r.task == key.task and key.metric in r.metrics]
        for key in keys
    ]
    return fmean(map(fmean, parts)) if all(parts) else None


def test_random_groups_give_the_harnesss_figures_and_their_items_agree(tmp_path):
    with_items = []
    for seed in range(40):
        (folder := tmp_path / str(seed)).mkdir()
        group = random_group(random.Random(seed), folder, "g")
        scores, records, _ = ours(folder, group)
        found = {name.rpartition("/")[2]: score.value for name, score in scores.items()}
        assert found == theirs(folder, group), seed
        for name, score in scores.items():
            if (value := from_items(name, score, records)) is None:
                assert score.low is None, (seed, name)
            else:
                assert value == pytest.approx(score.value), (seed, name)
            if "group:" in (folder / f"{key_info(name).task.split('/')[-1]}.yaml").read_text():
                with_items.append(value is not None)
    assert sum(with_items) > 40 and not all(with_items)


def test_random_groups_scored_apart_give_what_they_give_together(tmp_path):
    members = [random_group(random.Random(seed), tmp_path, f"g{seed}_") for seed in range(6)]
    suite = suite_for(tmp_path, write_group(tmp_path, "all", members, None))
    apart = {task: answered(suite.only([task]))[0] for task in suite.tasks()}
    assert len(apart) > len(members)
    assert {name: s for own in apart.values() for name, s in own.items()} == answered(suite)[0]
    for task, own in apart.items():
        parts = [part for name, score in own.items() for part in score.parts or [name]]
        assert all(suite.task_of(key_info(part).task) == task for part in parts)


def test_a_task_weighs_as_much_as_its_rows_that_have_a_value(tmp_path):
    write_task(tmp_path, "a", [{"none": {}}] * 8 + [{"none": {"acc": 1}}] * 2, ["acc"])
    write_task(tmp_path, "b", [{"none": {"acc": n // 5}} for n in range(6)], ["acc"])
    scores, _, warnings = ours(
        tmp_path, write_group(tmp_path, "g", ["a", "b"], [{"metric": "acc"}])
    )
    score = scores["lm_eval/g:acc"]
    assert (score.value, score.scored, score.total, warnings) == (3 / 8, 8, 16, [])
    assert score.low < 3 / 8 < score.high


def test_tasks_that_an_average_leaves_out_are_named(tmp_path):
    write_task(tmp_path, "a", [{"none": {"exact_match": 1}}] * 2, ["exact_match"])
    write_task(tmp_path, "b", [{"none": {"acc": 1}}] * 2, ["acc"])
    scores, _, [warning] = ours(tmp_path, write_group(tmp_path, "g", ["a"], [{"metric": "acc"}]))
    assert [name for name in scores if key_info(name).featured] == ["lm_eval/a:exact_match"]
    assert "group g averages acc" in warning and "no such average" in warning
    _, _, [warning] = ours(tmp_path, write_group(tmp_path, "g", ["a", "b"], [{"metric": "acc"}]))
    assert "1 of its 2 tasks lack under its filters, such as a." in warning
