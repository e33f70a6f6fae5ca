"""A comparison or a forecast, in words and tables."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from aptbench_callback.base.errors import UsageError
from aptbench_callback.stats.compare import Comparison, Standing, Verdict
from aptbench_callback.stats.curves import Curve, Mix
from aptbench_callback.stats.forecast import Forecast
from aptbench_callback.store.results import Evaluation
from aptbench_callback.suites.base import BPB
from aptbench_callback.suites.registry import featured_keys, key_info, listed_keys, main_key
from aptbench_callback.trackers.console import Table, number

_SCOPES = {
    "mixes": "The interval allows for the choice of items and for noise between seeds.",
    "runs": (
        "The interval allows for the choice of items and for noise between checkpoints. With one "
        "seed, this compares runs and not mixes: another seed could reverse it."
    ),
    "checkpoints": (
        "The interval allows for the choice of items, and holds for these checkpoints only."
    ),
}
_NOUNS = {"mixes": "mix", "runs": "run", "checkpoints": "checkpoint"}
_LONGEST_REPEATED_NAME = 16  # beyond it, a ranking gives ties by their rank


class Answer(NamedTuple):
    headline: str
    lines: list[str]  # how sure it is, and what it rests on


def answer(comparison: Comparison) -> Answer:
    key = comparison.key
    if len(comparison.mixes) == 2:
        verdict, scope, (a, b) = distinct_verdicts(comparison)[0], None, comparison.mixes
        headline, lines = _two(comparison, verdict)
    else:
        ranking = comparison.ranking()
        (a, verdict), b, scope = ranking[0].against[0], ranking[0].mix, about(ranking)
        headline, lines = _many(ranking, verdict)
    if verdict.net and verdict.net.control != key:
        kind, figures = _net_of_control(comparison, verdict, a.name, b.name)
        headline = f"{headline} {kind}".strip()
        lines += [figures] if figures else []
    if comparison.leaked:
        lines.append(_leaked(comparison, verdict, a, b))
    lines.append(f"{_describe(comparison, verdict)} {_SCOPES[scope or verdict.about]}")
    if (scope or verdict.about) == "checkpoints" and not comparison.is_of_steps:
        lines[-1] += " To compare runs, evaluate each at least five times."
    if (spread := comparison.panels[key].seed_spread(comparison.recent_points)) is not None:
        lines[-1] += f" Seeds of one mix have a standard deviation of {format_gap(key, spread)}."
    if unchecked := comparison.unchecked_runs():
        runs = len(comparison.curves)
        some = f"{unchecked} of the {runs} runs {'was' if unchecked == 1 else 'were'} not fully"
        beyond = " beyond the exclude file" * bool(comparison.listed)
        lines[-1] += f" {some if unchecked < runs else 'Not'} checked for leaks{beyond}."
    return Answer(headline, lines)


def _leaked(comparison: Comparison, verdict: Verdict, a: Mix, b: Mix) -> str:
    line = f"{len(comparison.leaked):,} leaked or excluded items are left out, for all runs alike."
    if (gap := comparison.gap_on_leaked(*map(comparison.mixes.index, (a, b)))) is not None:
        on_them, on_rest = (format_gap(verdict.key, n, "+") for n in (gap, verdict.difference))
        line += f" {b.name} minus {a.name} is {on_them} on them, and {on_rest} on the rest."
    return f"{line} A paraphrase is not found."


def _two(comparison: Comparison, verdict: Verdict) -> Answer:
    (a, b), key = comparison.mixes, comparison.key
    if verdict.verdict == "unclear":
        headline = f"No clear difference between {a.name} and {b.name} {_on(verdict)}."
        lines = [f"That is not a tie: {_could_be_missed(verdict)}."]
    else:
        winner = _named(b if verdict.verdict == "b" else a, "better", verdict.about)
        headline = f"{winner} {_on(verdict)}, by {_amount(key, abs(verdict.difference))}."
        lines = [_confidence(verdict)]
        panel, last = comparison.panels[key], [len(comparison.lined) - 1]
        if (panel.score(1, last) - panel.score(0, last)) * verdict.difference < 0:
            lines.append("At the last step alone the order is reversed: see --last 1.")
    decided = [v for v in distinct_verdicts(comparison) if v.verdict != "unclear"]
    for side, mix in zip("ab", comparison.mixes, strict=True):
        if side != verdict.verdict and (won := [v.key for v in decided if v.verdict == side]):
            lines.append(f"{mix.name} is better on {joined(won)}.")
    return Answer(headline, lines)


def _many(ranking: Sequence[Standing], lead: Verdict) -> Answer:
    """`lead` is that of the first over the second."""
    best, gap = ranking[0], _amount(lead.key, abs(lead.difference))
    if ties := best.names("unclear"):
        unclear = (verdict for _, verdict in best.against if verdict.verdict == "unclear")
        vaguest = max(unclear, key=lambda verdict: verdict.detectable)
        beaten = f"It is better than {joined(best.names('b'))}. " if best.names("b") else ""
        return Answer(
            f"{best.mix.name} leads {_on(lead)} by {gap}, but cannot be told from {joined(ties)}.",
            [f"{beaten}Unclear is not a tie: {_could_be_missed(vaguest)}."],
        )
    winner = _named(best.mix, "best", about(ranking[:1]))
    headline = f"{winner} {_on(lead)}, {gap} ahead of {ranking[1].mix.name}."
    return Answer(headline, [_confidence(lead)])


def _confidence(verdict: Verdict) -> str:
    low, high = (format_gap(verdict.key, end) for end in sorted(map(abs, interval(verdict))))
    return f"With at least 95% confidence, the gap is between {low} and {high}."


def _could_be_missed(verdict: Verdict) -> str:
    if verdict.detectable >= _widest(verdict):
        return "there are too few items to show a gap of any size"
    return f"a gap of up to {_amount(verdict.key, verdict.detectable)} could have been missed"


def _net_of_control(comparison: Comparison, verdict: Verdict, a: str, b: str) -> tuple[str, str]:
    """A sentence for the headline, and one with the figures."""
    net, kind = verdict.net, comparison.kind_of_gain(verdict)
    assert net is not None
    words = f"The gain is {kind}."
    if kind == "unclear":
        words = "It is unclear if the gain is specific or general."
    if verdict.verdict == "unclear":  # so there is no gain to speak of
        order = f"{a} is better than {b}" if net.verdict == "a" else f"{b} is better than {a}"
        outcome = "it is unclear too" if net.verdict == "unclear" else order
        return f"Net of the control, {outcome}.", ""
    if not (found := net_range(verdict)):
        return words, f"{verdict.key} cannot be set against the control, {net.control}."

    def better(value: float) -> str:
        size = f"{abs(value):.1%}" if value < math.inf else "far"
        return f"{size} {'better' if sign * value >= 0 else 'worse'}"

    # The percentages are of A's score, so they are said of B, whichever won.
    sign = key_info(verdict.key).sign
    value, (worst, best) = better(found[0]), map(better, found[1:][::sign])
    return words, (
        f"A general gain would also make it better on {net.control}. Net of that control, "
        f"{b} is {value} (from {worst} to {best})."
    )


def net_range(verdict: Verdict) -> tuple[float, float, float] | None:
    """The value and its interval. A ratio has no upper limit, so a vast end is left open."""
    if not (net := verdict.net) or net.control == verdict.key:
        return None
    if net.difference is None or net.low is None or net.high is None:
        return None
    return net.difference, net.low, net.high if net.high < net_reach(net.difference) else math.inf


def net_reach(difference: float) -> float:
    return 1 + 2 * abs(difference)


def few_tasks(scored: int, possible: int) -> str:
    return f" (only {scored} of its {possible} tasks)" * (scored < possible)


def _on(verdict: Verdict) -> str:
    return f"on {verdict.key}{few_tasks(verdict.tasks, verdict.possible_tasks)}"


def _describe(comparison: Comparison, verdict: Verdict) -> str:
    key, steps, last = verdict.key, comparison.recent_steps, comparison.lined[-1]
    items = f"{verdict.rows:,} items"
    if verdict.tasks == 1 < verdict.possible_tasks:
        items += f" of {comparison.panels[key].items.tasks[0].key.task}"
    when = at_step(last[0]) if len({evaluation.step for evaluation in last}) == 1 else ""
    if len(steps) > 1:
        when = f", in the mean of {len(steps)} evaluations from step {steps[0]:,} to {steps[-1]:,}"
    return f"{key} ({direction(key)}) is measured on {items}{when}."


def at_step(evaluation: Evaluation) -> str:
    """A saved model with no known step is stored as step 0."""
    return "" if evaluation.source and not evaluation.step else f" at step {evaluation.step:,}"


def in_plain_words(answer: Answer, key: str, keys: Iterable[str]) -> Answer:
    """For a reader who has never seen a key's name. The last line still gives the primary one."""
    info, (headline, (*lines, basis)) = key_info(key), answer
    if info.meaning:
        headline = headline.replace(f" on {key}", f" at {info.meaning}", 1)
        headline = headline.replace(f": {key} ", f": its score for {info.meaning} ", 1)
        name = f"{key} ({direction(key)})"
        basis = basis.replace(name, f"This score, {name},", 1)
    words = {name: key_info(name).meaning or name for name in keys if name.endswith(BPB)}
    words |= {name: label(name) for name in keys if name.startswith("control/")}  # one of several
    lines = [re.sub(r"[\w/]+", lambda word: words.get(word[0], word[0]), line) for line in lines]
    lines = [line.replace(" on predicting ", " at predicting ") for line in lines]
    if info.unit == "bits per byte":
        basis = f"Bits per byte say how much the right text surprises a model. {basis}"
    return Answer(headline, [*lines, basis])


def label(key: str) -> str:
    """A chart's title gives the unit."""
    name = key.removesuffix(BPB).replace("/", " ").replace("_", " ")
    return re.sub(r"\batomic$", "single skills", name)


def direction(key: str) -> str:
    return f"{'lower' if key_info(key).lower_is_better else 'higher'} is better"


def distinct_keys(
    names: Iterable[str], primary: str, parts: Callable[[str], Sequence[str]]
) -> list[str]:
    """The primary key first. Of keys that are means of the same tasks, one: an ability if any."""
    names = list(names)
    featured = featured_keys(names)
    tasks = [name for name in names if list(parts(name)) == [name]]
    kept: dict[frozenset[str], str] = {}
    for name in (primary, *featured, *tasks, *names):
        kept.setdefault(frozenset(parts(name)), name)
    order = [*featured, *names]
    order.sort(key=lambda name: (not key_info(name).headline, not name.endswith(BPB)))
    return [name for name in dict.fromkeys([primary, *order]) if name in kept.values()]


def distinct_verdicts(comparison: Comparison) -> list[Verdict]:
    verdicts, panels = {verdict.key: verdict for verdict in comparison.recent()}, comparison.panels
    keys = distinct_keys(verdicts, comparison.key, lambda key: panels[key].items.parts)
    return [verdicts[key] for key in keys]


def interval(verdict: Verdict) -> tuple[float, float]:
    """Cut to what a difference between two scores can be."""
    widest = _widest(verdict)
    return max(verdict.low, -widest), min(verdict.high, widest)


def _widest(verdict: Verdict) -> float:
    lowest, highest = key_info(verdict.key).bounds
    return (highest if highest < math.inf else max(verdict.a, verdict.b)) - lowest


def tables(comparison: Comparison) -> list[Table]:
    """The verdicts, then those net of a control if there are any."""
    if len(comparison.mixes) == 2:
        named = [(verdict.key, verdict) for verdict in distinct_verdicts(comparison)]
        rows = [[key, *_cells(verdict), *_counts(verdict)] for key, verdict in named]
        first = without_empty_columns(Table(["key", *_HEADINGS, "tasks", "items"], rows))
        gap, winners = "B − A", _BETTER
    else:
        ranking = comparison.ranking()
        named, first = [(mix.name, v) for mix, v in ranking[0].against], _ranking_table(ranking)
        gap, winners = "leader's gap", _LEADER
    nets = Table(["net of the control", "control", gap, "interval", "better"], [])
    for name, verdict in named:
        is_shown = verdict.key == comparison.key or key_info(verdict.key).featured
        if is_shown and (net := verdict.net) and (found := net_range(verdict)):
            value, low, high = found
            ends = f"{low:+.1%} " + (f"to {high:+.1%}" if high < math.inf else "or more")
            nets.rows.append([name, net.control, f"{value:+.1%}", ends, winners[net.verdict]])
    return [first, nets] if nets.rows else [first]


def _ranking_table(ranking: Sequence[Standing]) -> Table:
    best, rows = ranking[0], []
    key, leads = best.against[0][1].key, [None, *(verdict for _, verdict in best.against)]
    short = {standing.mix.name: standing.mix.name for standing in ranking}
    if max(map(len, short)) > _LONGEST_REPEATED_NAME:
        short = {name: f"#{place}" for place, name in enumerate(short, start=1)}
    for place, (standing, lead) in enumerate(zip(ranking, leads, strict=True), start=1):
        row = [str(place), standing.mix.name, str(len(standing.mix.seeds))]
        gap = _cells(lead)[2:4] if lead else ["", ""]
        ties = ", ".join(short[name] for name in standing.names("unclear"))
        rows.append([*row, number(key, standing.score), *gap, ties])
    headings = ["rank", "name", "seeds", key, "leader's gap", "interval", "cannot be told from"]
    return without_empty_columns(Table(headings, rows))


def without_empty_columns(table: Table) -> Table:
    columns = (
        column for column in zip(table.headings, *table.rows, strict=True) if any(column[1:])
    )
    headings, *rows = map(list, zip(*columns, strict=True))
    return Table(headings, rows)


def step_table(comparison: Comparison) -> Table:
    points = zip(comparison.lined, comparison.by_point([comparison.key]), strict=True)
    rows = [[f"{point[0].step:,}", *_cells(verdict)] for point, [verdict] in points]
    return Table(["step", *_HEADINGS], rows)


def legend(comparison: Comparison) -> str:
    return "A is {}, and B is {}.".format(*(mix.name for mix in comparison.mixes))


def about(standings: Sequence[Standing]) -> str:
    """What all of their verdicts can speak of."""
    found = {verdict.about for standing in standings for _, verdict in standing.against}
    return next(scope for scope in ("checkpoints", "runs", "mixes") if scope in found)


def chosen_key(curve: Curve, wanted: str | None) -> str:
    """The key that was asked for, in any case and with or without its series, or the main one."""
    latest = curve.evaluations[-1]
    if wanted is None:
        return main_key(latest.scores) or ""
    for key in latest.scores:
        if wanted.strip().lower() in (key.lower(), latest.curve_name(key).lower()):
            return key
    known = ", ".join(listed_keys(latest.scores))
    raise UsageError(f"--key: this run has no {wanted!r}. It has {known}.")


def forecast_answer(forecast: Forecast, tasks: str) -> Answer:
    history, end = forecast.history, forecast.at(forecast.history.end)
    step, fitted = history.steps[-1], forecast.fitted_steps
    digits = 1 if history.ceiling == 100 else 3
    if not history.ceiling:  # a small loss keeps three figures
        digits = max(digits, 2 - math.floor(math.log10(history.values[-1])))

    now, value, low, high = (
        f"{own:.{digits}f}" for own in (history.values[-1], end.value, end.low, end.high)
    )
    how_sure = f"The 95% interval is {low} to {high}."
    if forecast.decay_unknown:
        worst = low if history.ceiling else high
        how_sure = f"With 95% confidence it will be no worse than {worst}."
    return Answer(
        f"{history.key}{tasks} is forecast to end at {value}, at step {end.step:,}"
        f"{forecast.decay_caveat}.",
        [
            f"{how_sure} It was {now} at step {step:,}, {step / end.step:.0%} of the way.",
            f"The forecast rests on the {len(fitted)} evaluations since step {fitted[0]:,}.",
            *forecast.notes(),
        ],
    )


_HEADINGS = ["A", "B", "B − A", "interval", "better"]
_BETTER = {"a": "A", "b": "B", "unclear": "unclear"}
_LEADER = {"a": "this one", "b": "the leader", "unclear": "unclear"}


def _cells(verdict: Verdict) -> list[str]:
    key, (low, high) = verdict.key, interval(verdict)
    ends = f"{format_gap(key, low, '+')} to {format_gap(key, high, '+')}"
    if high == -low == _widest(verdict):
        ends = "too few items"
    a, b = (number(key, own) + "%" * (key_info(key).unit == "%") for own in (verdict.a, verdict.b))
    return [a, b, format_gap(key, verdict.difference, "+"), ends, _BETTER[verdict.verdict]]


def _counts(verdict: Verdict) -> list[str]:
    tasks = f"{verdict.tasks}/{verdict.possible_tasks}" if verdict.possible_tasks > 1 else ""
    return [tasks, f"{verdict.rows:,}"]


def _named(mix: Mix, degree: str, scope: str) -> str:
    if len(mix.seeds) > 1 and scope != "mixes":
        return f"{mix.name} has the {degree} {scope}"
    if len(mix.seeds) > 1 and mix.seeds[0].is_one_step:  # the other may be the same mix
        return f"{mix.name} is {degree}"
    return f"{mix.name} is the {degree} {_NOUNS[scope]}"


def brief(text: str | None, characters: int) -> str:
    line = " ".join((text or "").split())
    return line if len(line) <= characters else line[: characters - 1] + "…"


def joined(names: Sequence[str]) -> str:
    *others, last = names if len(names) <= 5 else [*names[:4], f"{len(names) - 4} more"]
    return f"{', '.join(others)} and {last}" if others else last


def _amount(key: str, value: float) -> str:
    return f"{format_gap(key, value)} {key_info(key).unit.replace('%', 'points')}".strip()


def format_gap(key: str, value: float, sign: str = "") -> str:
    """A small difference is known better than a score, so it gets one more digit."""
    info = key_info(key)
    return info.format(value, int(0 < abs(value) < 10.0 ** (1 - info.digits)), sign)
