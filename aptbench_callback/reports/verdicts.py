"""A comparison in words and tables."""

from collections.abc import Sequence

from aptbench_callback.reports.tables import Table
from aptbench_callback.stats.compare import Comparison, Standing, Verdict
from aptbench_callback.stats.mixes import Mix
from aptbench_callback.suites.keys import BPB, better_sign
from aptbench_callback.trackers.console import number

_SCOPES = {
    "mixes": (
        "This allows for the choice of items, and for noise between checkpoints and seeds. "
        "Equal mixes get any verdict here at most 5% of the time."
    ),
    "runs": (
        "With one seed, this is about runs and not mixes: another seed could reverse it. "
        "It allows for the choice of items, and for noise between checkpoints."
    ),
    "checkpoints": (
        "This is about these checkpoints only. It takes five common evaluations after step 0 to "
        "speak of runs, and several seeds to speak of mixes."
    ),
}
_NOUNS = {"mixes": "mix", "runs": "run", "checkpoints": "checkpoint"}


def summary(comparison: Comparison) -> tuple[list[str], Table]:
    """The conclusion first, then its scope."""
    key, steps = comparison.key, comparison.recent_steps
    direction = "higher" if better_sign(key) > 0 else "lower"
    where = f"step{'s' * (len(steps) > 1)} {', '.join(map(str, steps))}"
    basis = f"on {key} ({direction} is better), at {where}"
    lines, table = (_two if len(comparison.mixes) == 2 else _many)(comparison, basis)
    if (spread := comparison.panels[key].seed_spread(comparison.recent_points)) is not None:
        lines.append(f"Seeds of one mix have a standard deviation of {_fine(key, spread)}.")
    return lines, table


def step_table(comparison: Comparison) -> Table:
    rows = [
        [str(point[0].step), *_cells(comparison, verdict)]
        for point, verdicts in zip(comparison.lined, comparison.by_point(), strict=True)
        for verdict in verdicts
        if verdict.key == comparison.key
    ]
    return Table(["step", *_headings(comparison)], rows)


def _two(comparison: Comparison, basis: str) -> tuple[list[str], Table]:
    a, b = (mix.name for mix in comparison.mixes)
    verdicts = sorted(comparison.recent(), key=lambda verdict: verdict.key != comparison.key)
    first, key = verdicts[0], comparison.key
    if first.verdict == "unclear":
        conclusion = (
            f"No clear difference between {a} and {b} {basis}. That is not a tie: a gap under "
            f"{_fine(key, first.detectable)} could well have been missed."
        )
    else:
        winner = comparison.mixes[first.verdict == "b"]
        gap = _fine(key, abs(first.difference))
        conclusion = f"{_named(winner, 'better', first.about)} {basis}, by {gap}."
        final = comparison.panels[key].difference(0, 1, [len(comparison.lined) - 1])
        if final.value * first.difference < 0:
            conclusion += " At the last step alone the order is reversed: see --last 1."
    rows = [[verdict.key, *_cells(comparison, verdict)] for verdict in verdicts]
    if {"a", "b"} <= {verdict.verdict for verdict in verdicts}:
        conclusion += " The keys disagree on the winner."
    return [conclusion, _SCOPES[first.about]], Table(["key", *_headings(comparison)], rows)


def _many(comparison: Comparison, basis: str) -> tuple[list[str], Table]:
    ranking, key = comparison.ranking(), comparison.key
    best = ranking[0]
    conclusion = f"{_named(best.mix, 'best', about(ranking[:1]))} {basis}."
    if ties := best.names("unclear"):
        conclusion = f"{best.mix.name} leads {basis}, but cannot be told from {', '.join(ties)}."
    rows = [
        [
            *(str(place), standing.mix.name, str(len(standing.mix.seeds))),
            number(key, standing.score),
            ", ".join(standing.names("unclear")),
            ", ".join(standing.names("b")),
            _fine(key, max(verdict.detectable for _, verdict in standing.against)),
        ]
        for place, standing in enumerate(ranking, start=1)
    ]
    headings = ["rank", "name", "seeds", key, "tied with", "better than", "detectable"]
    return [conclusion, _SCOPES[about(ranking)]], Table(headings, rows)


def about(standings: Sequence[Standing]) -> str:
    """What all of their verdicts can speak of."""
    found = {verdict.about for standing in standings for _, verdict in standing.against}
    return next(scope for scope in ("checkpoints", "runs", "mixes") if scope in found)


def _named(mix: Mix, degree: str, scope: str) -> str:
    if len(mix.seeds) > 1 and scope != "mixes":
        return f"{mix.name} has the {degree} {scope}"
    return f"{mix.name} is the {degree} {_NOUNS[scope]}"


def _headings(comparison: Comparison) -> list[str]:
    a, b = (mix.name for mix in comparison.mixes)
    return [f"A: {a}", f"B: {b}", "B − A", "interval", "detectable", "coverage", "better"]


def _cells(comparison: Comparison, verdict: Verdict) -> list[str]:
    key, names = verdict.key, dict(zip("ab", (mix.name for mix in comparison.mixes), strict=True))
    tasks = f"{verdict.tasks}/{verdict.possible_tasks} tasks, "
    return [
        number(key, verdict.a),
        number(key, verdict.b),
        _fine(key, verdict.difference, "+"),
        f"{_fine(key, verdict.low, '+')} to {_fine(key, verdict.high, '+')}",
        _fine(key, verdict.detectable),
        f"{tasks if verdict.possible_tasks > 1 else ''}{verdict.rows:,} rows",
        names.get(verdict.verdict, "unclear"),
    ]


def _fine(key: str, value: float, sign: str = "") -> str:
    """Differences are known better than scores, so they get one more digit."""
    return f"{value:{sign}.{4 if key.endswith(BPB) else 2}f}"
