"""With `-s` the simulations print their rates. APTBENCH_TEST_TRIALS makes them more exact."""

import os
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from simulated_runs import CLUSTERS, METHOD, SIZES, STEPS, World

from aptbench_callback import UsageError
from aptbench_callback.stats.compare import Comparison, Net
from aptbench_callback.stats.curves import Curve, Mix
from aptbench_callback.store.results import Evaluation, ItemColumns, ItemRecord, Score
from aptbench_callback.store.run_folder import RunFolder

TRIALS = int(os.environ.get("APTBENCH_TEST_TRIALS", 200))
KEY, CODE, PROSE = "group/action_bpb", "control/code_bpb", "control/prose_bpb"
TASKS = [name.removesuffix("_bpb") for name in (KEY, CODE, PROSE)]
SCORES = dict.fromkeys([KEY, CODE, PROSE, TASKS[0]], Score(0, None, None, 0, 0))
EVALUATIONS = [
    Evaluation(step=step, attempt=1, status="ok", method=method, scores=SCORES)
    for method in [METHOD.model_copy(update={"control": "c"})]
    for step in STEPS[:8]
]
INDEXES = {
    clusters: ItemColumns.of(
        [
            ItemRecord(suite="", task=task, row=row, cluster=name(task, cluster))
            for task in TASKS
            for row, cluster in enumerate(CLUSTERS)
        ]
    ).index
    for clusters, name in {
        "apart": "{} {}".format,
        "shared": "{1}".format,
        "one passage": lambda task, cluster: f"{cluster}" if task == TASKS[0] else task,
    }.items()
}


def compare(a, b, *, clusters="apart", net_of=None):
    """Each side holds, for each seed, bits per byte by look, task and row."""

    def curve(run):
        found, sizes = Curve(RunFolder(Path()), EVALUATIONS[: len(run)]), np.tile(SIZES, len(TASKS))
        for evaluation, rates in zip(found.evaluations, run.reshape(len(run), -1), strict=True):
            metrics = {
                "gold_bits": rates * sizes,
                "gold_bytes": sizes,
                "correct": 1.0 * (rates < 2),
            }
            found.item_scores(evaluation).loaded = ItemColumns(INDEXES[clusters], metrics)
        return found

    mixes = [Mix(name, [*map(curve, seeds)]) for name, seeds in (("a", a), ("b", b))]
    return Comparison(mixes, by="step", key=KEY, last=3, net_of=net_of)


def headline(comparison):
    verdict = next(verdict for verdict in comparison.recent() if verdict.key == KEY)
    return verdict, comparison.kind_of_gain(verdict)


def mixes(trial, seeds, looks, factors):
    """The factors scale B's tasks. The key and the controls also have noise of their own.

    With one seed or checkpoint that noise cannot be measured, and verdicts do not speak of it.
    """
    draw = np.random.default_rng(trial)
    world = World(draw, seed_shift=0.01 * (seeds > 1), step_shift=0.01 * (looks > 1))

    def side(scale):
        runs = np.array(world.mix(seeds, np.linspace(0.5, 0.2, looks)))
        runs += draw.normal(0, world.seed_shift, (seeds, 1, len(TASKS), 1))
        runs += draw.normal(0, world.step_shift, (seeds, looks, len(TASKS), 1))
        return runs * np.array(scale)[:, None]

    return side([1, 1, 1]), side(factors)


def kinds(name, seeds, looks, factors, **options):
    trials = (mixes(trial, seeds, looks, factors) for trial in range(TRIALS))
    found = Counter(headline(compare(*pair, **options))[1] for pair in trials)
    shares = {kind: found[kind] / TRIALS for kind in ("specific", "general", "unclear")}
    print(f"\n{name}, {seeds} seeds, {looks} evaluations, {options}, {TRIALS} trials: {shares}")
    return shares


DESIGNS = pytest.mark.parametrize(("seeds", "looks"), [(3, 8), (1, 8), (1, 1)])


@DESIGNS
@pytest.mark.parametrize("clusters", ["apart", "shared"])
def test_a_purely_general_gain_is_rarely_called_specific(seeds, looks, clusters):
    shares = kinds("a general gain", seeds, looks, [0.8] * 3, clusters=clusters, net_of=CODE)
    assert shares["specific"] <= 0.05
    assert shares["general"] >= 0.8


@DESIGNS
def test_a_specific_gain_is_found(seeds, looks):
    shares = kinds("a half specific gain", seeds, looks, [0.8, 0.9, 0.9])
    assert shares["specific"] >= 0.8 and shares["general"] <= 0.05


def test_a_small_specific_gain_is_unclear_rather_than_general():
    assert kinds("a small specific gain", 1, 8, [0.97, 1, 1])["general"] <= 0.05


def test_the_net_is_the_keys_relative_change_less_the_controls():
    [run], _ = mixes(0, 1, 1, [1, 1, 1])
    scaled = run * np.array([0.8, 0.9, 1])[:, None]
    verdict, kind = headline(compare([run], [scaled]))
    assert (verdict.net.control, verdict.net.verdict, kind) == (CODE, "b", "specific")
    assert verdict.net.difference == pytest.approx(-0.1)
    swapped, kind = headline(compare([scaled], [run]))
    assert (swapped.net.control, swapped.net.verdict, kind) == (CODE, "a", "specific")
    nets = {v.key: v.net for v in compare([run], [scaled], net_of=PROSE.upper()).by_point()[0]}
    assert nets[KEY].difference == pytest.approx(-0.2)
    assert nets[PROSE] == Net(PROSE, 0, 0, 0, "unclear")
    assert nets[TASKS[0]] == Net(PROSE, None, None, None, "unclear")  # an accuracy
    with pytest.raises(UsageError, match="--net-of: these runs share no items of 'loss'"):
        compare([run], [scaled], net_of="loss")


def test_what_a_cluster_does_to_both_key_and_control_cancels():
    [run], _ = mixes(0, 1, 1, [1, 1, 1])
    gains = np.random.default_rng(0).normal(0.8, 0.1, CLUSTERS[-1] + 1)[CLUSTERS]
    nets = [headline(compare([run], [run * gains], clusters=c))[0].net for c in ("apart", "shared")]
    apart, shared = (net.high - net.low for net in nets)
    assert shared < apart / 3


def test_a_control_of_one_passage_shows_no_specific_gain():
    pair = mixes(0, 1, 1, [0.8, 0.9, 0.9])
    comparison = compare(*pair, clusters="one passage")
    assert headline(comparison)[1] == "unclear"
    assert "only 1 independent passage," in comparison.notes()[-1]
