"""Disk, resume and `compare` on long runs, beside the first release.

    python benchmarks/long_runs.py

Each version writes the same simulated runs in its own format: two mixes of six seeds, with 500
evaluations of 6,000 items, and with a tenth of the evaluations. Each job has a process of its own,
and times are CPU seconds. The release's `compare` would take over ten minutes at full size, so
there it is taken as ten times its time at a tenth, unless you pass --full.
"""

import argparse
import json
import math
import os
import random
import subprocess
import sys
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from time import process_time

ITEMS, EVALUATIONS = 6000, 500
RUNS = [f"{mix}{seed}" for mix in "ab" for seed in range(6)]
DISTINCT = 23  # writing 6,000 evaluations would take an hour, so they are links to this many
SETTINGS = {"early_stop": {"rule": "plateau", "min_delta": 1e-9}}
# Where a name is today, and in the release.
MODULES = {
    "official_manifest": ("items.item_sets", "records.item_sets"),
    "load_settings": ("config.loading", "records.config"),
    "RunFolder": ("store.run_folder", "records.run_folder"),
    "Curve": ("stats.curves", "decisions.curves"),
    "decide": ("stats.stopping", "decisions.stopping"),
    **dict.fromkeys(("Evaluation", "ItemRecord", "Method"), ("store.results", "records.results")),
    **dict.fromkeys(
        ("score_aggregates", "score_tasks"), ("suites.aptbench.scores", "scoring.aggregates")
    ),
}


def find(name):
    module = MODULES[name][os.environ["VERSION"] == "release"]
    return getattr(import_module(f"aptbench_callback.{module}"), name)


def simulated_records(tasks, seed):
    """The same items for every seed. Texts are random words, which compress poorly."""
    fixed, draw, record_type = random.Random(0), random.Random(seed), find("ItemRecord")
    words = ["".join(fixed.choices("abcdefghilmnoprstu-/._", k=6)) for _ in range(5000)]
    for number in range(ITEMS):
        task, row = tasks[number * len(tasks) // ITEMS], number
        is_text, size = task.answer in ("command", "phrase"), fixed.randint(20, 120)
        gold = " ".join(fixed.choices(words, k=size // 7)) if is_text else fixed.choice("ABCD")
        said = " ".join(draw.choices(words, k=size // 7)) if is_text else draw.choice("ABCD")
        metrics = {"correct": draw.random() < 0.3, "unreadable": draw.random() < 0.05}
        if task.has_bpb:
            metrics |= {"gold_bits": size * draw.gammavariate(20, 0.05), "gold_bytes": size}
        if task.answer == "letter":
            metrics |= {"chance": 0.25, "gold_prob": draw.random()}
        if task.answer == "phrase":
            metrics["rouge1"] = draw.random()
        yield record_type(
            suite="aptbench",
            task=task.name,
            row=row,
            cluster=f"{random.Random(f'{task.name}{row // 2}').getrandbits(64):016x}",
            prompt_hash=f"{fixed.getrandbits(64):016x}",
            prompt_tokens=fixed.randint(500, 4000),
            shots=3,
            gold=gold,
            output=said + ("\n" if is_text else ")"),
            prediction=said,
            metrics=metrics,
        )


def write_runs(folder, *sizes):
    tasks, pool = find("official_manifest")().tasks, find("RunFolder")(Path(folder, "pool"))
    about = {"items": "official", "note": None, "protocol": "fit", "comparable_with_paper": False}
    method = find("Method")(
        fingerprint="f" * 16, window=4096, backend="vllm", dtype="bfloat16", **about
    )
    totals, written = {task.name: ITEMS for task in tasks}, []
    for seed in range(DISTINCT):
        records = list(simulated_records(tasks, seed + 1))
        scores = find("score_aggregates")(records, totals, tasks)
        scores |= find("score_tasks")(records, totals)
        written.append(
            find("Evaluation")(step=seed, attempt=1, status="ok", method=method, scores=scores)
        )
        pool.write(written[-1], records)
    files = list((pool.path / "results").iterdir())
    for size in map(int, sizes):
        for number, name in enumerate(RUNS):
            run = find("RunFolder")(Path(folder, str(size), name))
            run.begin_attempt(find("load_settings")(SETTINGS), 4096, start_step=0)
            (results := run.path / "results").mkdir(exist_ok=True)
            for file in (file for file in files if not file.name.startswith("step-")):
                os.link(file, results / file.name)
            for step in range(1, size + 1):
                source = written[(5 * step + number) % DISTINCT]
                copy = source.model_copy(update={"step": step})
                (results / f"{copy.name}.json").write_text(copy.model_dump_json(indent=1))
                [items] = (f for f in files if f.name.startswith(f"{source.name}.items"))
                os.link(items, results / items.name.replace(source.name, copy.name))


def resume(folder):
    """All that a stop rule adds before training goes on. Prints its seconds."""
    curve, decide, settings = find("Curve"), find("decide"), find("load_settings")(SETTINGS)
    run, started = find("RunFolder")(Path(folder)), process_time()
    assert decide(curve.of(run), settings, None) is None
    print(process_time() - started)


def measure(environment, *arguments):
    """The output, CPU seconds and peak megabytes of one Python process."""
    command = [sys.executable, "-P", *map(str, arguments)]
    with TemporaryDirectory() as scratch, Path(scratch, "errors").open("w+") as errors:
        job = subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=errors)
        output = job.stdout.read()
        _, status, usage = os.wait4(job.pid, 0)
        errors.seek(0)
        if status:
            raise SystemExit(f"{command} failed:\n{errors.read()}")
    return output, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1000


def compare(environment, folder, *flags):
    mixes = [f"{mix}={folder}/{mix}?" for mix in "ab"]
    return measure(environment, "-m", "aptbench_callback", "compare", *mixes, *flags)


def require_same_verdicts(versions, folder):
    """Today's code on both formats must print what the release prints."""
    today, release = versions["today"], versions["release"]
    cases = ((release, "release"), (today, "release"), (today, "today"))
    outputs = (compare(env, folder / data / "4", "--json")[0].splitlines() for env, data in cases)
    for lines in zip(*outputs, strict=True):
        expected, *others = (json.loads(line) for line in lines)
        for found in others:
            for name in ("a", "b", "difference", "low", "high", "detectable"):
                assert math.isclose(found[name], expected[name], abs_tol=1e-9), (found, expected)
            assert all(found[name] == expected[name] for name in ("key", "verdict", "rows"))


def main():
    from released import released_environment

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--full", action="store_true", help="extrapolate nothing")
    parser.add_argument("--today-only", action="store_true", help="leave the release out")
    options, tenth = parser.parse_args(), EVALUATIONS // 10
    with TemporaryDirectory() as scratch:
        folder, versions = Path(scratch), {"today": dict(os.environ)}
        if not options.today_only:
            versions["release"] = released_environment(folder / "code")
        for version, environment in versions.items():
            environment["VERSION"] = version
            measure(environment, __file__, "write_runs", folder / version, 4, tenth, EVALUATIONS)
        if not options.today_only:
            require_same_verdicts(versions, folder)
        found = {}
        for size in (tenth, EVALUATIONS):
            for version, environment in versions.items():
                runs = folder / version / str(size)
                files = (file for file in (runs / RUNS[0]).rglob("*") if file.is_file())
                own = found[size, version] = {"disk MB": sum(f.stat().st_size for f in files) / 1e6}
                seconds, _, peak = measure(environment, __file__, "resume", runs / RUNS[0])
                own |= {"resume s": float(seconds), "resume MB": peak}
                for job in ("compare", "compare --json"):
                    if version == "today" or options.full or (size, job) == (tenth, "compare"):
                        _, own[f"{job} s"], own[f"{job} MB"] = compare(
                            environment, runs, *job.split()[1:]
                        )
                print(
                    size,
                    version,
                    {name: round(value, 1) for name, value in own.items()},
                    flush=True,
                )
    for name, value in found[EVALUATIONS, "today"].items():
        line = f"{name}: {value:.1f}, {value / found[tenth, 'today'][name]:.1f}x that of a tenth"
        if before := found.get((EVALUATIONS, "release"), {}).get(name):
            line += f"; the release takes {before / value:.1f}x as much"
        elif name.endswith(" s") and not options.today_only:  # its --json only takes longer
            line += f"; the release about {10 * found[tenth, 'release']['compare s'] / value:.0f}x"
        print(line)


if __name__ == "__main__":
    if jobs := [job for job in (write_runs, resume) if sys.argv[1:2] == [job.__name__]]:
        jobs[0](*sys.argv[2:])
    else:
        main()
