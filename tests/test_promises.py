"""What users' programs rely on. Add to `promises.json`; never take anything out of it."""

import inspect
import json
from pathlib import Path

import numpy as np
import pytest
import trajectories
import typer
from simulated_runs import World, on_disk
from support import FEW_ITEMS, ROOT, aptbench, flags, save_checkpoint, tiny_model

import aptbench_callback
from aptbench_callback.cli.app import app
from aptbench_callback.config.settings import walk

PROMISED = json.loads(Path(__file__).with_name("promises.json").read_text(encoding="utf-8"))


def signature(function):
    found = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in found.parameters.values() if p.name != "self"]
    return str(inspect.Signature(bare))


def python_names():
    public = {name: getattr(aptbench_callback, name) for name in aptbench_callback.__all__}
    assert issubclass(public.pop("UsageError"), ValueError)
    public["APTBenchMonitor.step"] = aptbench_callback.APTBenchMonitor.step
    return {name: signature(value) for name, value in public.items()}


def commands(group=None, prefix=""):
    """Each command's arguments in order, and then its flags."""
    found = {}
    for name, command in (group or typer.main.get_command(app)).commands.items():
        if hasattr(command, "commands"):
            found |= commands(command, f"{name} ")
            continue
        words = [word for p in command.params for word in (*p.opts, *p.secondary_opts)]
        arguments = [word for word in words if not word.startswith("-")]
        found[prefix + name] = " ".join(arguments + sorted(set(words) - set(arguments)))
    return found


def settings():
    return {name: field.default for name, field in walk()}


def json_fields(folder):
    world = World(np.random.default_rng(0))
    runs = [on_disk(folder / f"run{n}", run[:6]) for n, run in enumerate(world.mix(3))]
    model = save_checkpoint(folder / "model", tiny_model(max_position_embeddings=4096))
    source, few = trajectories.save_many(folder / "source", 4), flags(FEW_ITEMS)
    rows = [f"{n},{1 - n / 21},{1 + 1 / n if n <= 10 else ''}\n" for n in range(1, 21)]
    (curve := folder / "curve.csv").write_text("".join(["step,learning_rate,loss\n", *rows]))
    rows = [f"{n},{13 - n},{1 + 1 / n}\n" for n in range(1, 13)]
    (mixes := folder / "mixes.csv").write_text("".join(["mix/a,mix/b,loss\n", *rows]))
    calls = {
        "mix": ["mix", mixes, "--key=loss"],
        "forecast": ["forecast", curve, "--key=loss"],
        "compare net": ["compare", *runs[:2], "--net-of=planning_bpb"],
        "eval": ["eval", model, *few, "--output-dir", folder / "scored"],
        "show": ["show", folder / "scored"],
        "ladder": ["ladder", model, "--limit=1", "--likelihood-only"],
        "compare two": ["compare", *runs[:2], "--changes=1"],
        "compare more": ["compare", *runs],
        "report": ["report", runs[0], "--output", folder / "report.html"],
        "replay": ["replay", runs[0], "--early-stop-rule=target", "--early-stop-target=9"],
        "analyze": ["analyze", ROOT / "items/paper_scores.csv", "--against=swe_bench_verified"],
        "build": ["build", source, "--assume-successful", "--output-dir", folder / "built"],
        "items audit": ["items", "audit", "--items=builtin"],
        "items fetch": ["items", "fetch", "--items=builtin"],
        "items list": ["items", "list", *few, "--model", model],
        "items prompts": ["items", "prompts", *few, "--model", model],
        "doctor": ["doctor", *few, "--output-dir", folder / "next"],
        "sync": ["sync", folder / "scored"],
        "workspace": ["workspace", "--entity=a", "--project=b", "--dry-run"],
    }
    lines = {name: aptbench(*call, "--json").lines for name, call in calls.items()}
    lines["eval: items"] = lines["eval"][0]["items"]
    lines["eval: health"] = [lines["eval"][0]["health"]]
    lines["eval: details"] = lines["eval"][0]["details"].values()
    lines["compare two: recent"] = [lines["compare two"][-1]["recent"]]
    lines["compare net: net"] = [line["net"] for line in lines.pop("compare net") if line["net"]]
    return {name: " ".join(sorted(set().union(*own))) for name, own in lines.items()}


@pytest.mark.parametrize("part", [python_names, commands, settings])
def test_the_interface_is_as_promised(part):
    assert part() == PROMISED[part.__name__]


@pytest.mark.slow
def test_json_fields_are_as_promised(tmp_path):
    assert json_fields(tmp_path) == PROMISED["json_fields"]
