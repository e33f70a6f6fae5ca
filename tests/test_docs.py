"""The manual's commands run, and it names all that exists and nothing else."""

import json
import re
import shlex
import shutil
import subprocess
from contextlib import redirect_stdout, suppress
from io import StringIO
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
import trajectories
import typer
from simulated_runs import SIZES, TASKS, World, on_disk
from support import (
    FEW_ITEMS,
    ROOT,
    aptbench,
    outside,
    save_checkpoint,
    tiny_model,
    tiny_tokenizer,
    tiny_trainer,
)

import aptbench_callback
from aptbench_callback.cli.app import app
from aptbench_callback.config.settings import walk
from aptbench_callback.store.run_folder import RunFolder

README, MEASUREMENTS = ROOT / "README.md", ROOT / "benchmarks/README.md"
PAGES = [README, *sorted(ROOT.glob("docs/*.md")), MEASUREMENTS]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))

# A command is run here unless it holds one of the texts in these two tables.
NOT_RUN = {
    "pip install": "needs the network",
    "python -m venv": "only prepares an install",
    "--sidecar-devices": "needs GPUs",
    "vllm-node.sh": "needs several nodes",
    "make test": "runs the tests",
    "make lint": "CI runs it",
    "make install": "CI runs it",
    "pytest -s": "runs tests that CI runs",
    "benchmarks/": "is a measurement that takes minutes",
    "examples/specific_gain.py": "downloads trajectories, and trains for minutes",
    "convert_to_hf.py": "needs torchtitan",
    "convert_nanotron_to_hf": "needs nanotron",
    "python export.py": "needs Megatron-Bridge",
    "from megatron": "needs Megatron-Bridge",
    "from axolotl": "needs Axolotl",
    "from llamafactory": "needs LLaMA-Factory",
    "from swift": "needs ms-swift",
}
RUN_BY = {
    "make demo": "test_the_demo_shows_bits_per_byte_falling",
    "#SBATCH": "test_training_with_its_own_sidecar_outlives_a_requeue",
    "examples/watch.sbatch": "test_training_and_a_scoring_job_both_outlive_their_time_limits",
    "examples/trainer_zero3.py": "test_the_zero3_example_swaps_each_snapshot_into_one_server",
    "examples/accelerate_loop.py": "test_the_accelerate_example_under_zero3",
    "examples/compare_mixes.py": "test_the_mixes_example_ends_in_a_verdict_and_a_report",
    "examples/leaky_mix.py": "test_a_leaky_mix_wins_only_without_the_check",
    "examples/ladder_climb.py": "test_the_example_starts_to_climb",
    "convert_from_litgpt": "test_a_real_trainer_is_scored_while_it_trains",
    "convert_olmo_core.py": "test_a_real_trainer_is_scored_while_it_trains",
    "s3://": "test_a_run_is_followed_through_a_real_s3_server",
    "hf://": "test_a_hub_models_revisions_are_scored",
    "items fetch": "test_a_public_set_is_downloaded_once_with_its_outcomes",
    "--llm-url": "test_faults_change_nothing_and_no_finished_request_is_made_again",
}
# These flags follow a command that holds the text, so that it downloads nothing and soon ends.
OWN_RUNS = "--trajectories TRAJECTORIES --outcomes OUTCOMES"
MORE_FLAGS = {
    "aptbench watch": "--once",
    "aptbench workspace": "--dry-run",
    "aptbench ladder": "--limit 1",
    "--config pretrain": f"{OWN_RUNS} --max-context 512",
    "--tasks env_setup": "--items APTBENCH_CHECKOUT --rows 0:8",
}
FEW = "--items builtin --tasks terminal --limit 1"
# Here the files are those that the manual used, so the output must be the one that it shows.
SAME_OUTPUT = (
    "llama-8b/",
    "paper_scores.csv",
    "half.csv",
    "runs/190M",
    "--write-exclude runs/exclude",
    "run.json",
)


class Example(NamedTuple):
    language: str
    code: str
    output: str  # the text block that follows its own block


def read(page):
    return page.read_text(encoding="utf-8")


def blocks(page):
    return re.findall(r"(?ms)^```(\w*)\n(.*?)^```", read(page))


def commands_in(script):
    if script.startswith("#!") or "\nwhile " in script:
        yield script
        return
    command = ""
    for line in script.replace("\\\n", " ").splitlines(keepends=True):
        command += line
        with suppress(ValueError):  # a quotation goes on in the next line
            shlex.split(command, comments=True)
            yield command.strip()
            command = ""
    assert not command


def examples(page):
    found = blocks(page)
    for (language, code), (next_language, text) in zip(found, [*found[1:], ("", "")], strict=False):
        for part in {"sh": commands_in(code), "python": [code]}.get(language, []):
            yield Example(language, part, text if next_language == "text" else "")


def runs_here(example):
    return not any(text in example.code for text in NOT_RUN | RUN_BY)


def flags_by_command(group, prefix=""):
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from flags_by_command(command, f"{name} ")
        else:
            yield prefix + name, {flag for p in command.params for flag in p.opts}


def anchors(page):
    prose = re.sub(r"(?ms)^```.*?^```", "", read(page))
    headings = re.findall(r"(?m)^#+ (.*)", prose)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def links(page):
    found = re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", read(page))
    return [((page.parent / file).resolve() if file else page, anchor) for file, anchor in found]


def sources(folder):
    return "\n".join(map(read, (ROOT / folder).rglob("*.py")))


@each_page
def test_each_link_leads_somewhere(page):
    for target, anchor in links(page):
        assert target.exists(), target
        assert not anchor or anchor in anchors(target), (target, anchor)


def test_each_page_is_one_click_from_the_readme():
    assert {page.resolve() for page in PAGES[1:]} <= {target for target, _ in links(README)}


def test_the_code_names_only_pages_that_exist():
    named = set(re.findall(r"docs/[\w-]+\.md", sources("aptbench_callback")))
    assert named
    assert [page for page in named if not (ROOT / page).exists()] == []


def test_each_quoted_symptom_is_a_message_of_ours():
    symptoms = re.findall(r'(?m)^\|[^|"]*"([^"]+)"', read(ROOT / "docs/troubleshooting.md"))
    messages = sources("aptbench_callback")
    assert symptoms
    assert [symptom for symptom in symptoms if symptom not in messages] == []


def test_each_setting_preset_and_public_name_is_documented():
    reference, manual = read(ROOT / "docs/settings.md"), "\n".join(map(read, PAGES))
    table = reference.partition("## Settings")[2].partition("\n## ")[0]
    assert set(re.findall(r"(?m)^\| `(.*?)` \|", table)) == {name for name, _ in walk()}
    assert [p for p in ROOT.glob("configs/*.yaml") if f"`{p.stem}`" not in reference] == []
    assert [name for name in aptbench_callback.__all__ if name not in manual] == []


def test_each_command_is_documented_and_has_the_flags_that_it_is_shown_with():
    known = dict(flags_by_command(typer.main.get_command(app)))
    assert [name for name in known if f"`{name}`" not in read(ROOT / "docs/settings.md")] == []
    manual = re.sub(r"\\\n|\n +(?=--)", " ", "\n".join(map(read, PAGES)))
    shown = re.findall(r"(?m)(?:^ *|[`(])aptbench ((?:items )?\w+)([^`#\n]*)", manual)
    assert {command for command, _ in shown} == set(known)
    for command, rest in shown:
        ours = rest.partition("--convert '")[0]  # a converter's flags follow
        assert set(re.findall(r"--[\w-]+", ours)) <= known[command], command


def test_each_benchmark_is_shown_with_flags_that_it_has():
    shown = dict(re.findall(r"(benchmarks/\w+\.py)(.*)", read(MEASUREMENTS)))
    scripts = {f"benchmarks/{path.name}": read(path) for path in ROOT.glob("benchmarks/*.py")}
    assert set(shown) == {name for name, source in scripts.items() if name in source}
    for name, rest in shown.items():
        assert [flag for flag in re.findall(r"--[\w-]+", rest) if flag not in scripts[name]] == []


def test_each_command_is_run_or_accounted_for():
    shown = [example for page in PAGES for example in examples(page)]
    here = [e.code for e in shown if e.language == "sh" and runs_here(e)]
    assert [code for code in here if not code.startswith("aptbench ")] == []
    excused = [example.code for example in shown if not runs_here(example)]
    assert [text for text in NOT_RUN | RUN_BY if not any(text in code for code in excused)] == []
    assert [t for t in (*MORE_FLAGS, *SAME_OUTPUT) if not any(t in code for code in here)] == []
    tests = sources("tests")
    assert [name for name in RUN_BY.values() if f"def {name}" not in tests] == []


@each_page
def test_what_is_not_run_has_valid_syntax(page):
    known = {"sh", "python", "text", "yaml", "json", "csv", "toml"}  # so that no command hides
    assert {language for language, _ in blocks(page)} <= known
    for example in (example for example in examples(page) if not runs_here(example)):
        if example.language == "python":
            compile(example.code, page, "exec")
        else:
            subprocess.run(["bash", "-n"], input=example.code, text=True, check=True)


def block(page, start):
    [text] = [text for _, text in blocks(page) if text.startswith(start)]
    return text


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text, encoding="utf-8")


def add_exports(_):
    callback = aptbench_callback.APTBenchCallback(FEW_ITEMS, mode="export")
    tiny_trainer("runs/my-run", [callback], steps=1).train()


def add_checkpoints(_):
    shutil.copytree("MODEL", "checkpoints/step500")


def add_a_large_config(_):
    from transformers import LlamaConfig

    sizes = {"intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128_256}
    LlamaConfig(**sizes).save_pretrained("llama-8b")


def add_runs(page):
    names = [f"{mix}-{seed}" for mix in ("prose", "prose+agents") for seed in (0, 1)]
    names += ["small", "medium", "large"]
    for name, run in zip(names, World(np.random.default_rng(0)).mix(len(names)), strict=True):
        on_disk(Path("runs", name), run[:3], steps=(12, 36, 60))


def add_runs_and_controls(page):
    add_runs(page)
    write("scores.csv", block(page, "model,"))
    weights = np.random.default_rng(0).dirichlet([3, 3, 1], 12)
    rows = np.hstack([weights, 1 - np.log(weights) @ [[0.01, 0.1], [0.03, 0.02], [0.05, 0]]])
    np.savetxt("mixes.csv", rows, delimiter=",", header=block(page, "mix/").split()[0], comments="")
    write("code.txt", read(Path(__file__))[:5000])
    write("prose.txt", read(ROOT / "LICENSE")[:5000])
    other = save_checkpoint(Path("other"), tiny_model(seed=1, max_position_embeddings=4096))
    given = [*FEW.split(), "--control=code=code.txt", "--control=prose=prose.txt"]
    assert aptbench("eval", other, "--output-dir=runs/b", *given).code == 0


def add_the_public_run(_):
    for step in (500, 1000):
        save_checkpoint(Path(f"checkpoints/step{step}"), tiny_model(seed=step))
    curve = pd.read_csv(outside("curves") / "190M-1xC.csv")
    half = curve.assign(mean_bpb=curve.mean_bpb.where(curve.step <= 3800))
    half.to_csv("half.csv", index=False)
    looks = [np.full((len(TASKS), len(SIZES)), value) for value in curve.mean_bpb]
    run = on_disk(Path("runs/190M"), looks, steps=curve.step.tolist())
    RunFolder(run).store_planned_rates(1, list(zip(curve.step, curve.learning_rate, strict=True)))


def add_the_checkout(_):
    Path("APTBENCH_CHECKOUT").symlink_to(outside("aptbench"))


def add_own_items(page):
    write("mine/tasks.yaml", block(page, "format: 1"))
    write("mine/next_command.txt", block(page, "Give the next command."))
    write("mine/next_command.jsonl", block(page, '{"plan"'))
    write("CORPUS", read(ROOT / "LICENSE"))


def add_a_harness_task(page):
    write("sums.yaml", block(page, "task: sums"))
    write("sums.jsonl", re.search(r'`(\{"sum".*?)`', read(page))[1])


def add_one_run(_):
    turns = [
        trajectories.Turn("I will find the sum.", "grep -n total cart.py", "7:    total = net"),
        trajectories.Turn("", "sed -i '7s/net/net + tax/' cart.py", ""),
    ]
    run = trajectories.Run("run", "The cart's total leaves out the tax.", turns)
    write("run.json", json.dumps(trajectories.as_openai_chat(run) | {"resolved": True}))


FILES_OF_A_PAGE = {
    "training.md": add_exports,
    "recipes.md": add_checkpoints,
    "cost.md": add_a_large_config,
    "comparing.md": add_runs_and_controls,
    "python.md": add_runs,
    "forecast.md": add_the_public_run,
    "items.md": add_the_checkout,
    "build.md": add_own_items,
    "lm-eval.md": add_a_harness_task,
    "trajectories.md": add_one_run,
}


@pytest.fixture(scope="module")
def shared_files(tmp_path_factory):
    """Files under the manual's own names. A tiny model stands in for each model."""
    folder = tmp_path_factory.mktemp("manual")
    model = save_checkpoint(folder / "MODEL", tiny_model(max_position_embeddings=4096))
    (folder / "HuggingFaceTB").mkdir()
    for name in ("CHECKPOINT", "my-model", "HuggingFaceTB/SmolLM2-135M"):
        (folder / name).symlink_to(model)
    (folder / "items").symlink_to(ROOT / "items")
    runs = trajectories.save_many(folder / "TRAJECTORIES", 12)
    write(folder / "OUTCOMES", "\n".join(path.stem for path in runs.iterdir()))
    return list(folder.iterdir())


def run_command(code):
    words = shlex.split(code.replace("--trajectories swe-verified", OWN_RUNS), comments=True)
    words = words[1 : words.index(">") if ">" in words else None]
    for text, more in MORE_FLAGS.items():
        words += more.split() * (text in code)
    if words[0] in ("eval", "watch") and "--items" not in words:
        words += FEW.split()
    outcome = aptbench(*words)
    assert outcome.code == 0, f"{code}\n{outcome.out}\n{outcome.err}"
    assert outcome.out or outcome.err, code
    if words[0] == "watch":  # which also exits 0 when a step has failed
        assert {line["status"] for line in aptbench("show", words[1], "--json").lines} == {"ok"}
    return outcome.out


def run_python(code):
    names = {name: getattr(aptbench_callback, name) for name in aptbench_callback.__all__}
    names |= {"model": tiny_model(), "tokenizer": tiny_tokenizer(), "loader": range(2)}
    names["optimizer"] = SimpleNamespace(step=lambda: None)
    names["Trainer"] = lambda _, processing_class, callbacks: tiny_trainer("out", callbacks)
    exporting = FEW_ITEMS | {"mode": "export"}
    with redirect_stdout(StringIO()) as printed:
        exec(code.replace('Monitor("quick"', f"Monitor({exporting}"), names)
    return printed.getvalue()


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if any(map(runs_here, examples(page)))],
    ids=lambda page: str(page.relative_to(ROOT)),
)
def test_the_commands_run(page, shared_files, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # `doctor` fails where the disk could not take an 8B model.
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**12))
    for path in shared_files:
        Path(path.name).symlink_to(path)
    if add_files := FILES_OF_A_PAGE.get(page.name):
        add_files(page)
    for language, code, shown in filter(runs_here, examples(page)):
        printed = run_python(code) if language == "python" else run_command(code)
        if any(text in code for text in SAME_OUTPUT):
            assert shown, code
            for piece in re.split(r"[…\n]", shown):
                assert " ".join(piece.split()) in " ".join(printed.split()), printed
