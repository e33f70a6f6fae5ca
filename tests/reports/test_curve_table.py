"""A training log gives the curve and the schedule that the run really had, or is refused."""

import csv
import math
import random

import pytest
from support import aptbench

from aptbench_callback import UsageError
from aptbench_callback.reports.curve_table import read_history

END = 4000
# Each column of rates, with its multiple of the schedule. None is no rate at all.
RATES = [
    {"learning_rate": 1},
    {"train/learning_rate": 1, "train/learning_rate__MIN": None},
    {"learning-rate": 1, "learning-rate vs samples": None},
    {"optim/learning_rate_group0": 1, "optim/learning_rate_group1": 1},
    {"optim/LR (group 0)": 1, "optim/LR (group 1)": 0.5},
    {"lr-AdamW/pg1": 1, "lr-AdamW/pg1-momentum": None, "lr-AdamW/pg2": 0.1},
    {"lr-FusedAdam/frozen": 0, "lr-FusedAdam/rest": 1, "lr-FusedAdam/rest-weight_decay": None},
    {"lr/AdamW": 1, "lr/Muon": 20},
]
# Each column that counts, from the step and the row. The first is the one to read.
STEPS = [
    {"step": lambda step, row: step},
    {"train/global_step": lambda step, row: step, "_step": lambda step, row: row},
    {"iteration": lambda step, row: step, "Step": lambda step, row: row},
]


def cosine(step, peak=1e-3):
    return peak * (0.55 + 0.45 * math.cos(math.pi * step / END))


def write(path, rows, columns=None, **dialect):
    columns = columns or list(dict.fromkeys(name for row in rows for name in row))
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, columns, **dialect)
        writer.writeheader()
        writer.writerows(rows)
    return path


def random_run(draw):
    """What was logged, in order, and what of it was never rolled back."""
    log, scores, rates, start, resumes = [], {}, {}, 0, draw.randint(0, 3)
    for launch in range(resumes + 1):
        peak, stop = draw.choice([1e-3, 8e-4]), max(start + draw.randrange(250, 600, 50), 1000)
        scores, rates = ({s: v for s, v in own.items() if s <= start} for own in (scores, rates))
        for step in range(start + 50, stop + 1, 50):
            rates[step] = cosine(step, peak)
            log.append((step, "rate", rates[step]))
            if step % 100 == 0:
                scores[step] = 2 + draw.random()
                log.append((step, "score", scores[step]))
        start = stop // 100 * 100 - draw.choice([100, 200] if launch < resumes else [0])
    return log, scores, rates, resumes


def test_random_logs_of_resumed_runs_give_what_was_never_rolled_back(tmp_path):
    for seed in range(50):
        draw = random.Random(seed)
        log, scores, rates, resumes = random_run(draw)
        future = {step: cosine(step) for step in range(3500, END + 1, 100)}
        groups, counters = draw.choice(RATES), draw.choice(STEPS)
        rows = []
        for step, kind, value in [*log, *((s, "rate", rate) for s, rate in future.items())]:
            row = {name: count(step, len(rows)) for name, count in counters.items()}
            if kind == "score":
                rows.append(row | {"eval/loss": value})
            else:
                rows.append(row | {n: 0.9 if k is None else k * value for n, k in groups.items()})
        if not resumes and draw.random() < 0.5:
            draw.shuffle(rows)
        columns = [*counters, *groups, "eval/loss"]
        draw.shuffle(columns)
        path = write(tmp_path / "log.csv", rows, columns, delimiter=draw.choice(",;\t"))

        history = read_history(path, "loss")
        assert dict(zip(history.steps, history.values, strict=True)) == scores, seed
        assert ("was resumed" in " ".join(history.notes)) == bool(resumes), seed
        found, expected = dict(history.rates), rates | future
        scale = found[END] / expected[END]
        assert {s: found[s] / scale for s in expected} == pytest.approx(expected), seed


def plain(step="step", **rates):
    rates = rates or {"lr": cosine}
    return [
        {step: n, "val_loss": 2 + 9 * n**-0.4 if n <= END / 2 else ""}
        | {name: rate(n) for name, rate in rates.items()}
        for n in range(100, END + 1, 100)
    ]


def changed(rows, **cells):
    return [row | cells for row in rows]


@pytest.mark.parametrize(
    "rows",
    [
        [*plain()[:20], *changed(plain()[:20], val_loss=3), *plain()[20:]],
        [*plain()[:9], *changed(plain()[9:10], step=500), *plain()[10:]],
        [*plain()[:10], *changed(plain()[9:10], val_loss=3), *plain()[10:]],
        [*plain()[:12], *changed(plain()[9:12], val_loss=3), *plain()[12:]][::-1],
    ],
    ids=["two runs", "a mistyped step", "one step twice", "a resume, upside down"],
)
def test_two_scores_for_a_step_are_refused_where_the_rows_show_no_resume(rows, tmp_path):
    with pytest.raises(UsageError, match=r"line \d+: step .* has another val_loss .* resumed"):
        read_history(write(tmp_path / "log.csv", rows), "val_loss")


def test_a_late_result_that_was_rolled_back_is_left_out(tmp_path):
    def launch(first, last, score):
        for step in range(first, last + 1, 50):
            late = {"aptbench/step": step - 50, "aptbench/overall_bpb": score}
            yield {"train/global_step": step, "lr": cosine(step)} | (late if step % 100 else {})

    rows = [*launch(100, 1150, 2), *launch(1100, 1250, 1), {"train/global_step": END, "lr": 0}]
    history = read_history(write(tmp_path / "log.csv", rows), "overall_bpb")
    assert (history.steps[-3:], history.values[-3:]) == ([1000, 1100, 1200], [2, 1, 1])


def test_a_log_that_litgpts_logger_wrote(tmp_path):
    """Validation has a row of its own, without `iter`."""
    rows = []
    for row in plain():
        rows.append({"iter": row["step"], "step": row["step"] - 1, "learning_rate": row["lr"]})
        rows.append({"step": row["step"] - 1, "val_loss": row["val_loss"]})
    history = read_history(write(tmp_path / "log.csv", rows), "val_loss")
    assert (history.steps, history.end) == (list(range(99, END // 2, 100)), END - 1)
    rows = [row | {"step": number} for number, row in enumerate(rows)]  # which counts log calls
    with pytest.raises(UsageError, match="line 3: val_loss needs a whole number under iter"):
        read_history(write(tmp_path / "log.csv", rows), "val_loss")


def test_a_failed_guess_lists_the_columns_and_flags_name_them(tmp_path):
    def forecast(rows, *flags):
        path = write(tmp_path / "log.csv", rows)
        return aptbench("forecast", path, "--key=val_loss", "--json", *flags)

    expected, rows = forecast(plain()).lines, plain("Updates", eta=cosine)
    assert expected[-1]["step"] == END
    assert "--step-column says), and others. It has updates, val_loss, eta" in forecast(rows).err
    refusal = forecast(rows, "--step-column=Updates").err
    assert "Give --rate-column one of its columns: updates, val_loss, eta." in refusal
    assert forecast(rows, "--step-column=Updates", "--rate-column=eta").lines == expected

    rows = plain(**{"lr-Muon": lambda _: 0.02, "lr-AdamW": cosine})
    assert "two schedules, lr_muon and lr_adamw. Give --rate-column" in forecast(rows).err
    assert forecast(rows, "--rate-column=lr-AdamW").lines == expected
