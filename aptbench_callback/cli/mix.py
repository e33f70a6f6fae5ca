"""`aptbench mix`"""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pandas as pd
import typer

from aptbench_callback.base.errors import UsageError
from aptbench_callback.base.log import logger
from aptbench_callback.cli.flags import JsonFlag
from aptbench_callback.cli.output import print_json, print_paragraphs, print_table
from aptbench_callback.reports.mix_table import MixTable, read_runs, read_weights
from aptbench_callback.reports.score_table import column_name
from aptbench_callback.stats.mixing import Held, Interval, MixFit, draw_mixes, propose, runs_needed
from aptbench_callback.suites.scoring import Array

app = typer.Typer()
_UNPROVEN = "A better score here is not yet shown to make a better agent."


def _repeatable(metavar: str, help: str) -> Any:
    return typer.Option(metavar=metavar, help=f"{help} Repeatable.")


@app.command()
def mix(
    inputs: Annotated[
        list[str] | None,
        typer.Argument(metavar="RUN…_OR_CSV", help="Finished runs, or a CSV file."),
    ] = None,
    key: Annotated[
        list[str] | None, _repeatable("KEY[=WEIGHT]", "To improve. Default: overall_bpb.")
    ] = None,
    hold: Annotated[
        list[str] | None, _repeatable("KEY[=LEVEL]", "To keep from getting worse.")
    ] = None,
    size: Annotated[list[str] | None, _repeatable("SOURCE=TOKENS", "A source's size.")] = None,
    tokens: Annotated[float | None, typer.Option(min=1, help="The next run's tokens.")] = None,
    max_repeats: Annotated[float, typer.Option(min=0, help="Of any source, in that run.")] = 4,
    candidates: Annotated[
        Path | None, typer.Option(help="Predict the mixes in this CSV file instead.")
    ] = None,
    draws: Annotated[int | None, typer.Option(min=1, help="With no runs: how many mixes.")] = None,
    seed: Annotated[
        int, typer.Option(min=0, help="With no runs: the same seed draws the same.")
    ] = 0,
    as_json: JsonFlag = False,
) -> None:
    """Propose the next data mix from finished runs. With no runs, draw a first set of mixes."""
    sizes = _amounts("--size", size or [], default="")
    if candidates and (hold or sizes or not inputs):
        raise UsageError("--candidates needs finished runs, and takes no --hold or --size.")
    if not inputs:
        if len(sizes) < 2:
            raise UsageError("Name finished runs or a CSV file. To draw mixes, give each --size.")
        most = _most_weight(list(sizes), sizes, tokens, max_repeats)
        count = draws or runs_needed(len(sizes))
        drawn = draw_mixes(np.array([*sizes.values()]), most, count, seed)
        return _print_mixes(pd.DataFrame(drawn, columns=list(sizes)), None, as_json)
    keys = _amounts("--key", key or ["overall_bpb"], default="1")
    levels = _amounts("--hold", [entry for entry in hold or [] if "=" in entry], default="")
    held_keys = [entry.partition("=")[0] for entry in hold or []]
    table = read_runs(inputs, [*keys, *held_keys])
    for note in table.notes:
        logger.warning(note)
    # In the first key's direction, so one that runs the other way is subtracted.
    shares = np.array([*keys.values()]) * table.signs[: len(keys)] * table.signs[0]
    shares /= abs(shares).sum()
    terms = (f"{share:.3g} × {own}" for own, share in zip(keys, shares, strict=True))
    name = next(iter(keys)) if shares[0] == 1 else " + ".join(terms).replace("+ -", "− ")
    weights, scores = table.weights.to_numpy(), table.scores.to_numpy()
    fit = MixFit(weights, scores[:, : len(keys)] @ shares, name)
    if candidates:
        return _print_mixes(_candidates(candidates, list(table.weights)), fit, as_json)
    if sizes and not tokens:
        raise UsageError("--size limits a source only with --tokens, the length of the next run.")
    held = {
        own: Held(MixFit(weights, scores[:, column], own), table.signs[column], levels.get(own))
        for column, own in enumerate(held_keys, start=len(keys))
    }
    most = _most_weight(list(table.weights), sizes, tokens, max_repeats)
    line = _proposal(table, fit, held, most) | {"key": name, "notes": [*table.notes, _UNPROVEN]}
    (print_json if as_json else _print_proposal)(line)


def _proposal(table: MixTable, fit: MixFit, held: dict[str, Held], most: Array) -> dict[str, Any]:
    sign, sources = table.signs[0], list(table.weights)
    proposal, best, allowed = propose(fit, sign, [*held.values()], most)
    value, *ends = (sign * end for end in fit.change(fit.weights[best], proposal, noisy=True))
    return {
        "weights": dict(zip(sources, proposal.tolist(), strict=True)),
        **fit.predict(proposal)._asdict(),
        "lower_is_better": sign < 0,
        "gain": Interval(value, *sorted(ends))._asdict(),
        "best_run": table.weights.index[best],
        "best_weights": table.weights.iloc[best].to_dict(),
        "best_obeys_limits": bool(allowed),
        "held": {
            name: key.fit.change(fit.weights[best], proposal, noisy=True)._asdict()
            | {"score": key.fit.predict(proposal)._asdict()}
            for name, key in held.items()
        },
        "effects": {
            n: own and own._asdict() for n, own in zip(sources, fit.effects(), strict=True)
        },
        "rank_correlation": fit.correlation,
        "runs": len(table.weights),
    }


def _print_proposal(line: dict[str, Any]) -> None:
    gain, direction = line["gain"], "lower" if line["lower_is_better"] else "higher"
    limits = "within the limits" if line["best_obeys_limits"] else "though it breaks the limits"
    doubt = " So it is worse." if gain["high"] < 0 else " So it may be no better."
    print_paragraphs(
        [
            f"The proposed mix is predicted to score {_text(line)} on {line['key']} "
            f"({direction} is better).",
            f"By the fit, {line['best_run']} has the best mix so far, {limits}. The gain over it "
            f"is {_text(gain, '+')}.{doubt * (gain['low'] <= 0)}",
            *(
                f"{key} is predicted at {_text(change['score'])}, a change of {_text(change, '+')}."
                for key, change in line["held"].items()
            ),
            f"The fit to {line['runs']} runs has a cross-validated rank correlation of "
            f"{line['rank_correlation']:.2f}. Intervals are 95%. {_UNPROVEN}",
            "",
        ]
    )
    rows = []
    for name, effect in line["effects"].items():
        weights = (f"{line[mix][name]:.4f}" for mix in ("weights", "best_weights"))
        rows.append([name, *weights, _text(effect, "+") if effect else "no run had so much"])
    print_table(["source", "proposed", "best so far", "change in the score for a tenth more"], rows)


def _print_mixes(mixes: pd.DataFrame, fit: MixFit | None, as_json: bool) -> None:
    rows = []
    for _, weights in mixes.iterrows():
        predicted = fit.predict(weights.to_numpy())._asdict() if fit else {}
        if as_json:
            print_json({"weights": weights.to_dict(), **predicted})
        text = ", ".join(f"{name}: {weight:.4f}" for name, weight in weights.items())
        rows.append([f"{{{text}}}"])
        if fit:
            rows[-1].append(_text(predicted) + ", untested" * (not fit.is_near(weights.to_numpy())))
    if not as_json:
        print_table(["mix", *["predicted score"] * bool(fit)], rows)
    if far := sum(not fit.is_near(weights) for weights in mixes.to_numpy()) if fit else 0:
        logger.warning(f"{far:,} of these lie outside the mixes tried, where the fit is untested.")


def _candidates(path: Path, sources: list[str]) -> pd.DataFrame:
    known = {column_name(source): source for source in sources}
    weights = read_weights(path)[1].rename(columns=lambda name: known.get(column_name(name), name))
    if unknown := [name for name in weights if name not in sources and weights[name].any()]:
        raise UsageError(f"--candidates: no run was trained on {unknown[0]}.")
    if weights.empty:
        raise UsageError(f"--candidates: {path} holds no mixes below its header.")
    return weights.reindex(columns=sources, fill_value=0.0)


def _most_weight(
    sources: list[str], sizes: dict[str, float], tokens: float | None, repeats: float
) -> Array:
    if unknown := [name for name in sizes if name not in sources]:
        raise UsageError(f"--size: {unknown[0]} is none of {', '.join(sources)}.")
    available = repeats * np.array([sizes.get(name, np.inf) for name in sources])
    most = available / tokens if tokens else np.ones(len(sources))
    if not most.sum() > 1:
        raise UsageError(
            f"The sources cannot fill {tokens:g} tokens with --max-repeats {repeats:g}."
        )
    return most.clip(max=1)


def _amounts(flag: str, entries: Sequence[str], default: str) -> dict[str, float]:
    amounts = {}
    for name, _, amount in (entry.partition("=") for entry in entries):
        amounts[name] = float(pd.to_numeric(amount or default, errors="coerce"))
        if not 0 < (abs(amounts[name]) if flag == "--key" else amounts[name]) < np.inf:
            raise UsageError(
                f"{flag}: write {name}=NUMBER, with a positive number such as 2 or 1e9."
            )
    return amounts


def _text(interval: dict[str, Any], sign: str = "") -> str:
    """With two figures of the interval's width."""
    digits = max(0, 1 - math.floor(math.log10(interval["high"] - interval["low"] or 1)))
    return "{} ({} to {})".format(
        *(f"{interval[end]:{sign}.{digits}f}" for end in Interval._fields)
    )
