"""The page of `aptbench report`, and the file with its first picture."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from aptbench_callback.base.errors import UsageError
from aptbench_callback.reports import run_charts, verdicts
from aptbench_callback.reports.charts import MOST_BANDS, Lines, Picture, palette
from aptbench_callback.reports.page import require_suffix, write_output, write_page
from aptbench_callback.reports.verdicts import Answer
from aptbench_callback.stats.compare import Change, Comparison, IncomparableError, largest_changes
from aptbench_callback.stats.curves import Curve, Mix, jumps, parts_of, require_tokens, run_names
from aptbench_callback.stats.forecast import Forecast, NoForecastError, forecast_of, history_of
from aptbench_callback.stats.leaks import is_checked, leaked_items, listed_items, without
from aptbench_callback.store.questions import read_questions, shortened
from aptbench_callback.store.results import Evaluation, ItemRecord
from aptbench_callback.suites.registry import featured_keys, key_info, suites_of
from aptbench_callback.trackers.console import Table, log_line, number, score_details, span
from aptbench_callback.trackers.samples import bits_per_byte, correct, sample

_SAMPLES, _CHANGES, _CHARACTERS, _NOTE_CHARACTERS = 34, 10, 4000, 400


class Inspected(NamedTuple):
    title: str
    change: str
    preview: str
    question: str
    gold: str
    answers: Table


class Report:
    def __init__(
        self,
        mixes: Sequence[Mix],
        *,
        by: str,
        key: str | None,
        last: int,
        net_of: str | None,
        exclude: Path | None,
    ) -> None:
        self._mixes, self._axis = mixes, "tokens" if by == "tokens" else "step"
        self._curves = curves = [curve for mix in mixes for curve in mix.seeds]
        self._names = run_names([curve.run for curve in curves])
        self._comparison: Comparison | None = None
        self._picture: Picture | None = None
        require_tokens(curves, by)
        self._exclude = exclude
        self._leaked = leaked_items((curve, math.inf) for curve in curves)
        self._leaked |= listed_items(exclude, curves) if exclude else set()
        if len(mixes) == 1:
            if net_of:
                raise UsageError("--net-of is for two runs or mixes, or more.")
            self._key = verdicts.chosen_key(curves[0], key)
            clean = self._without_leaked(curves[0])
            if self._key not in clean.evaluations[-1].scores:
                raise UsageError(f"Every item of {self._key} has leaked, or is excluded.")
            self.answer = self._of_one_run(clean)
            self._picture = run_charts.of_run(clean, self._key)
            return
        try:
            self._comparison = found = Comparison(
                mixes, by=by, key=key, last=last, net_of=net_of, exclude=exclude
            )
        except IncomparableError as error:  # each run's own curves are still worth a page
            self._key = verdicts.chosen_key(curves[0], None)
            self.answer = Answer("No verdict: these runs cannot be compared.", [str(error)])
        else:
            self._key, self.answer = found.key, verdicts.answer(found)
            self._picture = run_charts.of_comparison(found, self._axis)

    def write(self, path: Path, title: str = "") -> Path | None:
        """A page gets its picture beside it. Returns the picture's file."""
        suffix = require_suffix(path, ".html", ".png", ".svg")
        keys = self._curves[0].evaluations[-1].scores
        headline, lines = verdicts.in_plain_words(self.answer, self._key, keys)
        answer = Answer(headline, self._shareable(lines))
        if suffix == ".html":
            self._write_page(path, title, answer)
            path, suffix = path.with_suffix(".png"), ".png"
        elif not self._picture:
            raise UsageError(f"There is nothing to draw. {self.answer.lines[0]}")
        if not self._picture:
            path.unlink(missing_ok=True)  # an earlier one may name a winner
            return None
        # A picture is passed on alone, so it carries what the page says beside it.
        notes = [note for note in self._notes() if not note.startswith("Evaluations of")]
        stops = self._shareable(_stops(self._names, self._curves))
        more = [verdicts.brief(note, _NOTE_CHARACTERS) for note in (*stops, *notes)]
        headline = f"{title}: {headline}" if title else headline
        write_output(path, self._picture.render(suffix[1:], headline, [*answer.lines, *more]))
        return path

    def _shareable(self, lines: Iterable[str]) -> list[str]:
        """With runs by their names, and other files without their folders."""
        names = {str(c.run.path): name for c, name in zip(self._curves, self._names, strict=True)}
        runs = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
        path = re.compile(rf"{runs}|(?<![^\s'\"(])/(?:[^\s/]+/)+")
        return [path.sub(lambda found: names.get(found[0], ""), line) for line in lines]

    def _without_leaked(self, curve: Curve) -> Curve:
        keys = [self._key, *featured_keys(curve.evaluations[-1].scores)]
        return without(curve, self._leaked, dict.fromkeys(keys))

    def _notes(self) -> list[str]:
        caveats = self._comparison.notes() if self._comparison else _left_out(self._curves)
        return self._shareable(dict.fromkeys([*_disclaimers(self._curves), *caveats]))

    def _of_one_run(self, curve: Curve) -> Answer:
        name, key, latest = self._names[0], self._key, curve.evaluations[-1]
        score = latest.scores[key]
        tasks = verdicts.few_tasks(*score.task_counts)
        basis = f"{key} ({verdicts.direction(key)}) is measured on {score.scored:,} items."
        if self._leaked:
            basis += f" {len(self._leaked):,} leaked or excluded items are left out."
        if not is_checked(self._curves[0], latest.step):
            basis += " Not fully checked for leaks."
        if len(self._curves) > 1:
            basis += f" This is the first of {len(self._curves)} seeds."
        steps = [f"{after:,}" for _, after in jumps(curve, key)]
        jumped = [f"The score jumps at step {verdicts.joined(steps)}."] if steps else []
        try:
            headline, lines = verdicts.forecast_answer(Forecast(history_of(curve, key)), tasks)
            return Answer(f"{name}: {headline}", [lines[0], *jumped, " ".join([basis, *lines[1:]])])
        except NoForecastError as error:
            refusal = f" No forecast. {error}" * (len(curve.evaluations) > 1)
        lines = [*jumped, basis + refusal]
        if interval := span(key, score.low, score.high):
            lines.insert(0, f"Its 95% interval, for the choice of items, is {interval}.")
        value = f"{number(key, score.value)} {key_info(key).unit}".replace(" %", "%").strip()
        return Answer(f"{name}: {key}{tasks} is {value}{verdicts.at_step(latest)}.", lines)

    def _write_page(self, path: Path, title: str, answer: Answer) -> None:
        comparison, curves, names = self._comparison, self._curves, self._names
        paired = comparison if len(self._mixes) == 2 else None
        latest = comparison.lined[-1] if comparison else [c.evaluations[-1] for c in curves]
        items = _Items(names, curves, latest)
        clean = [Mix(mix.name, [*map(self._without_leaked, mix.seeds)]) for mix in self._mixes]
        charts, empty = run_charts.curve_charts(clean, self._axis, self._key)
        if self._picture:  # that of a single run has some of its curves already
            above = [*self._picture.main, *self._picture.small]
            drawn = [[line.ranges for line in c.lines] for c in above if isinstance(c, Lines)]
            charts = [c for c in charts if c.level or [own.ranges for own in c.lines] not in drawn]
        colours = zip(self._mixes, palette(len(self._mixes)), strict=True)
        sections = [_run_section(name, c, self._key) for name, c in zip(names, curves, strict=True)]
        write_page(
            path,
            "run_report.html",
            title=title or " · ".join(mix.name for mix in self._mixes),
            heading=title,
            answer=answer,
            jumps=self._jumps() if len(curves) == 1 else [],
            picture=self._picture,
            stops=self._shareable(_stops(names, curves)),
            notes=self._notes(),
            forecasts=self._forecast_table() if len(curves) > 1 else None,
            sides=verdicts.legend(paired) if paired else "",
            verdicts=verdicts.tables(comparison) if comparison else [],
            key=self._key,
            leaked=len(self._leaked),
            steps=verdicts.step_table(paired) if paired and len(paired.lined) > 1 else None,
            legend=[(mix.name, len(mix.seeds), colour) for mix, colour in colours],
            charts=charts,
            empty=empty,
            has_bands=len(curves) <= MOST_BANDS,
            runs=[(name, self._shareable(lines), table) for name, lines, table in sections],
            changed=items.changed(paired) if paired else [],
            samples=[items.inspect(r) for r in sample(list(items.records[0].values()), _SAMPLES)],
        )

    def _jumps(self) -> list[tuple[str, list[Inspected]]]:
        [curve], key, found = self._curves, self._key, []
        for steps in jumps(self._without_leaked(curve), key):
            sides = [curve.at(step) for step in steps]
            with suppress(UsageError):  # its items are lost, or the key has none
                mixes = [Mix(str(step), [side]) for step, side in zip(steps, sides, strict=True)]
                pair = Comparison(mixes, by="final", key=key, last=1, exclude=self._exclude)
                before, after = (number(key, pair.panels[key].score(side, [0])) for side in (0, 1))
                first, second = (f"at step {step:,}" for step in steps)
                title = f"From {before} {first} (A) to {after} {second} (B)"
                found.append((title, _Items(self._names * 2, sides, pair.lined[-1]).changed(pair)))
        return found

    def _forecast_table(self) -> Table | None:
        key, rows = self._key, []
        for name, curve in zip(self._names, self._curves, strict=True):
            if forecast := forecast_of(self._without_leaked(curve), key):
                history, end = forecast.history, forecast.end()
                now = [f"{history.steps[-1]:,}", number(key, history.values[-1])]
                later = [f"{end.step:,}", number(key, end.value), span(key, end.low, end.high)]
                rows.append([name, *now, *later, " ".join(forecast.notes())])
        headings = ["run", "at step", key, "ends at step", "forecast", "95% interval", ""]
        return Table(headings, rows) if rows else None


def _change(key: str, change: Change) -> str:
    a, b, gap = number(key, change.a), number(key, change.b), change.b - change.a
    return f"A {a}, B {b} ({key_info(key).format(gap, sign='+')})"


class _Items:
    def __init__(
        self, names: Sequence[str], curves: Sequence[Curve], latest: Sequence[Evaluation]
    ) -> None:
        self._names = [name + verdicts.at_step(e) for name, e in zip(names, latest, strict=True)]
        self._questions = read_questions(curves[0].run, latest[0])
        self.records = [
            {(r.task, r.row): r for r in curve.run.items_unless_damaged(evaluation)}
            for curve, evaluation in zip(curves, latest, strict=True)
        ]

    def changed(self, pair: Comparison) -> list[Inspected]:
        changes = largest_changes(pair, _CHANGES)
        return [self.inspect(change.records[0], _change(pair.key, change)) for change in changes]

    def inspect(self, item: ItemRecord, change: str = "") -> Inspected:
        rows = []
        for name, records in zip(self._names, self.records, strict=True):
            record = records.get((item.task, item.row))
            if record and (record.prompt_hash, record.gold) == (item.prompt_hash, item.gold):
                bits, right = bits_per_byte(record), correct(record)
                outcome = {True: "right", False: record.failure or "wrong", None: ""}[right]
                output = shortened(record.output or "", _CHARACTERS)
                rows.append([name, output, outcome, "" if bits is None else f"{bits:.3f}"])
        title, question = self._questions.title(item), self._questions.of(item)
        preview, gold = verdicts.brief(item.gold, 90), shortened(item.gold or "", _CHARACTERS)
        table = verdicts.without_empty_columns(Table(["run", "output", "", "bits per byte"], rows))
        return Inspected(title, change, preview, question * (question != title), gold, table)


def _run_section(name: str, curve: Curve, primary: str) -> tuple[str, list[str], Table]:
    latest = curve.evaluations[-1]
    assert latest.method is not None
    lines = [f"{latest.method.describe()}. Fingerprint {latest.method.fingerprint}."]
    lines += [log_line(e, {}) for e in curve.run.evaluations() if e.status != "ok"]
    scores = {k: s for k, s in latest.scores.items() if s.value or not key_info(k).diagnostic}
    keys = verdicts.distinct_keys(scores, primary, lambda key: parts_of(key, [latest]))
    rows = [
        [key, number(key, scores[key].value), *score_details(key, scores[key])]
        for key in scores
        if key in keys or not scores[key].parts
    ]
    table = Table(["key", "score", "95% interval", "chance", "coverage"], rows)
    return name + verdicts.at_step(latest), lines, table


def _disclaimers(curves: Sequence[Curve]) -> list[str]:
    methods = [method for curve in curves if (method := curve.evaluations[-1].method)]
    notes = [method.note for method in methods] + [s.note for m in methods for s in suites_of(m)]
    return [note for note in dict.fromkeys(notes) if note]


def _stops(names: Sequence[str], curves: Sequence[Curve]) -> Iterator[str]:
    for name, curve in zip(names, curves, strict=True):
        if stop := next((e.stop for e in curve.evaluations if e.stop), None):
            yield f"The stop rule of {name} fired. {stop.reason}"


def _left_out(curves: Sequence[Curve]) -> Iterator[str]:
    for curve in (curve for curve in curves if not curve.is_one_step):
        scored = sum(evaluation.status == "ok" for evaluation in curve.run.evaluations())
        if others := scored - len(curve.evaluations):
            yield f"Evaluations of {curve.run.path} left out: {others} of another series."
