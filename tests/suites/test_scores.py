import csv
from collections import Counter

import numpy as np
import pytest
from support import outside

from aptbench_callback.items.item_sets import official_manifest, open_items
from aptbench_callback.store.results import ItemRecord
from aptbench_callback.suites.aptbench.scores import score_aggregates, score_tasks
from aptbench_callback.suites.scoring import Key, Sample, interval
from aptbench_callback.trackers.console import coverage

TASKS = official_manifest().tasks
TOTALS = {task.name: 100 for task in TASKS}
ACCURACY, BITS = Key.accuracy("accuracy"), Key.bits_per_byte("bits")


def record(task, row=0, **metrics):
    return ItemRecord(suite="aptbench", task=task, row=row, cluster=f"{task}{row}", metrics=metrics)


def paper_aggregates(row):
    records = [record(task.name, correct=float(row[task.name]) / 100) for task in TASKS]
    for one in records:
        if rouge := row.get(f"{one.task}:rouge1"):
            one.metrics["rouge1"] = float(rouge) / 100
    return score_aggregates(records, TOTALS, TASKS)


def test_aggregates_reproduce_the_paper():
    rows = list(csv.DictReader(outside("reference/paper_scores.csv").read_text().splitlines()))
    assert len(rows) == 14
    for row in rows:
        scores = paper_aggregates(row)
        for key in ("swe", "dr"):
            assert scores[key].value == pytest.approx(float(row[key]), abs=0.00501), row["model"]
            assert scores[key].missing == ()
    rows = [row for row in rows if row["swe_bench_verified"]]
    agents = [float(row["swe_bench_verified"]) for row in rows]
    for key, expected in {"swe": 0.69, "swe_short": 0.84, "dr": 0.78, "dr_short": 0.87}.items():
        ours = [paper_aggregates(row)[key].value for row in rows]
        assert np.corrcoef(ours, agents)[0, 1] == pytest.approx(expected, abs=0.005)


def test_an_ability_is_the_plain_mean_of_its_tasks_and_says_what_it_lacks():
    records = [record("env_setup/action", row, correct=row == 0) for row in range(4)]
    records.append(record("deepresearch/summ_ans_en", correct=1, rouge1=0))
    action = score_aggregates(records, TOTALS, TASKS)["action"]
    assert action.value == (25 + 100) / 2
    assert coverage(action) == "2/6 tasks, 5/200 rows"


def test_bits_per_byte_is_total_bits_over_total_bytes():
    records = [
        record("env_setup/error", 0, gold_bits=10, gold_bytes=10),
        record("env_setup/error", 1, gold_bits=90, gold_bytes=30),
    ]
    assert score_tasks(records, TOTALS)["env_setup/error_bpb"].value == 2.5
    atomic = score_aggregates(records, TOTALS, TASKS)["atomic_bpb"]
    assert coverage(atomic) == "1/3 tasks and 3 with no bpb, 2/100 rows"


def test_a_domain_has_a_guessing_floor_and_coverage_weighs_tasks_as_the_score_does():
    records = [record("env_setup/action", row, correct=0) for row in range(900)]
    records += [record("env_setup/error", row, correct=0, chance=0.25) for row in range(10)]
    swe = score_aggregates(records, TOTALS | {"env_setup/action": 900}, TASKS)["swe"]
    assert swe.chance == 12.5
    assert coverage(swe) == "2/8 tasks, 910/1,000 rows, 55% of the average task"


@pytest.mark.parametrize(("right", "above_chance"), [(5, False), (28, False), (60, True)])
def test_a_choice_task_is_marked_when_it_is_no_better_than_chance(right, above_chance):
    records = [record("env_setup/error", n, correct=n < right, chance=0.25) for n in range(100)]
    score = score_tasks(records, TOTALS)["env_setup/error"]
    assert (score.chance, score.above_chance) == (25, above_chance)


def test_a_score_of_zero_has_a_width():
    low, high = interval([Sample([0] * 40, [1] * 40, list(map(str, range(40))))], ACCURACY)
    assert low == pytest.approx(0, abs=1e-12)
    assert 0.05 < high < 0.15


def real_sizes(task, clusters):
    items = open_items(str(outside("aptbench")), [task])
    sizes = Counter(item.cluster for item in items.rows(items.tasks[0]))
    return np.array(list(sizes.values())[:clusters])


def covered(truth, draw, key, trials=1000):
    bounds = [interval(draw(), key) for _ in range(trials)]
    share = np.mean([low <= truth <= high for low, high in bounds])
    print(f"covered {share:.1%}")
    return share


@pytest.mark.slow
@pytest.mark.parametrize("correlation", [0.01, 0.3])
@pytest.mark.parametrize("accuracy", [0.01, 0.10, 0.25])
@pytest.mark.parametrize(
    ("task", "clusters"),
    [
        ("env_setup/action", 30),
        ("env_setup/action", 280),
        ("deepresearch/plan_zh", 142),
        ("deepresearch/summ_ans_en", 76),
    ],
)
def test_intervals_cover_a_true_accuracy(task, clusters, accuracy, correlation):
    sizes, random = real_sizes(task, clusters), np.random.default_rng(0)
    names = np.repeat(np.arange(len(sizes)), sizes).tolist()
    concentration = 1 / correlation - 1

    def draw():
        rates = random.beta(accuracy * concentration, (1 - accuracy) * concentration, len(sizes))
        right = random.random(len(names)) < np.repeat(rates, sizes)
        return [Sample(right.tolist(), [1] * len(names), names)]

    assert 0.92 <= covered(accuracy, draw, ACCURACY) <= 0.99


def test_intervals_cover_the_bits_per_byte_of_two_tasks_that_share_clusters():
    sizes, random = real_sizes("deepresearch/plan_zh", 40), np.random.default_rng(0)
    names = np.repeat(np.arange(len(sizes)), sizes).tolist()

    def draw():
        difficulty = np.repeat(random.gamma(10, 0.1, len(sizes)), sizes)
        lengths = random.integers(5, 80, (2, len(names)))
        noise = random.gamma(10, 0.1, lengths.shape)
        return [
            Sample((rate * difficulty * own * size).tolist(), size.tolist(), names)
            for rate, own, size in zip((1, 2), noise, lengths, strict=True)
        ]

    assert 0.92 <= covered(1.5, draw, BITS) <= 0.99
