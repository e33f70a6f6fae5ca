"""Made-up agent runs, saved in each format that `aptbench build` reads."""

import json
from functools import cache
from random import Random
from typing import NamedTuple

import pytest
from support import aptbench, json_lines, outside

WORDS = """ledger parcel invoice sensor router tariff garden ticket harbour lantern orchard pillar
quarry saddle timber valley walnut anchor bridge candle""".split()  # noqa: SIM905


class Turn(NamedTuple):
    thought: str
    command: str
    output: str
    code: int = 0


class Run(NamedTuple):
    name: str
    task: str
    turns: list
    answer: str = ""


def coding_run(number):
    """Each thought and output ends in a mark that names its run and step."""
    rng = Random(number)
    package, function, *modules = rng.sample(WORDS, 8)
    files = [f"{package}/{rng.choice(['', 'core/', 'io/'])}{module}.py" for module in modules]
    target, line, test = files[0], rng.randint(20, 900), f"tests/test_{function}.py"
    looks = [
        (f"head -40 {files[1]}", "import os"),
        ("git log --oneline", "a41c2f9 Tidy up"),
        (f'grep -rn "load_{function}" {package}', "\n".join(f"{f}:7: load" for f in files[:3])),
        (f"python -c 'import {package}'", ""),
    ]
    steps = [(f"find {package} -name '*.py'", "\n".join(sorted(files)))]
    steps += rng.sample(looks, rng.randint(1, 3))
    if number % 3:
        needed = rng.choice(WORDS) + "lib"
        steps += [(f"make {function}", f"No module named {needed}", 2)]
        steps += [(f"pip install {needed}=={rng.randint(1, 9)}.0", "Installed")]
    steps += [
        (
            f"cat {target}",
            f"def load_{function}(rows):\n    return rows[1:]\n" * rng.randint(1, 60),
        ),
        (f"sed -i '{line}s/1:/0:/' {target}", ""),
        (f"python -m pytest {test} -q", f"{rng.randint(2, 40)} passed"),
        (rng.choice(["git diff", f"git commit -am 'Fix {function}'"]), "done"),
    ]
    return _marked(number, f"Case {number}: load_{function} in {package} loses a row.", steps)


def checking_run(number):
    """As `coding_run`, and then it reads its change and tests it with a script of its own."""
    run, rng = coding_run(number), Random(number)
    target, line = run.turns[-3].command.split()[-1], rng.randint(20, 900)
    script, name = f"check_{rng.choice(WORDS)}.py", run.task.split()[2]
    steps = [(turn.command, turn.output.rpartition("\n")[0], turn.code) for turn in run.turns]
    steps[-1:-1] = [
        (f'grep -n "{name}" {target}', f"{line}:def {name}(rows):"),
        (f"sed -n '{line},{line + 9}p' {target}", "    return rows[0:]"),
        (f"cat > {script} <<EOF\nprint({name}([1]))\nEOF", ""),
        (f"python {script}", "[1]"),
        (f"rm {script}", ""),
    ]
    return _marked(number, run.task, steps)


def research_run(number):
    rng = Random(number)
    town, other, trade = (word.capitalize() for word in rng.sample(WORDS, 3))
    founder = f"{rng.choice(WORDS).capitalize()} {rng.choice(WORDS).capitalize()}son"
    page = f"wiki/{town}_{rng.randint(10, 99)}.html"
    steps = [
        (f'search "{trade} works of {town}"', f"wiki/{other}.html\n{page}"),
        (f"fetch {page}", f"The works were founded by {founder}."),
        (f'search "{town} guild records {rng.randint(1700, 1900)}"', "The records agree."),
    ]
    task = f"Case {number}: who founded the {trade} works of {town}?"
    return _marked(number, task, steps)._replace(answer=f"Final answer: {founder}")


def _marked(number, task, steps):
    turns = [
        Turn(f"On to {name}. thought@{number}.{n}", command, f"{out}\nseen@{number}.{n}", *code)
        for n, (command, out, *code) in enumerate(steps, start=1)
        for name in [command.split()[-1]]
    ]
    return Run(f"case-{number}", task, turns)


def _call(number, turn):
    function = {"name": "bash", "arguments": json.dumps({"command": turn.command})}
    return {"id": f"c{number}", "type": "function", "function": function}


def as_openai_chat(run):
    messages = [{"role": "user", "content": [{"type": "text", "text": run.task}]}]
    for n, turn in enumerate(run.turns):
        messages += [
            {"role": "assistant", "content": turn.thought, "tool_calls": [_call(n, turn)]},
            {"role": "tool", "tool_call_id": f"c{n}", "content": _worded(turn)},
        ]
    return {"messages": [*messages, {"role": "assistant", "content": run.answer or "Done."}]}


def as_mini_swe_agent(run):
    messages = [{"role": "user", "content": f"<pr_description>{run.task}</pr_description> Go."}]
    for turn in run.turns:
        result = f"<returncode>{turn.code}</returncode>\n<output>\n{_worded(turn)}</output>"
        said = f"THOUGHT: {turn.thought}\n\n```bash\n{turn.command}\n```"
        messages += [{"role": "assistant", "content": said}, {"role": "user", "content": result}]
    return {"messages": messages, "info": {"exit_status": "Submitted"}}


def as_swe_agent(run):
    history = [
        {"role": "user", "agent": "main", "content": f"ISSUE:\n{run.task}\nINSTRUCTIONS: Go."}
    ]
    for turn in run.turns:
        history += [
            {"role": "assistant", "thought": turn.thought, "action": turn.command},
            {"role": "user", "content": _worded(turn)},
        ]
    return {"history": history}


def as_openhands(run):
    events = [{"id": 0, "source": "user", "action": "message", "args": {"content": run.task}}]
    for n, turn in enumerate(run.turns, start=1):
        arguments = {"command": turn.command, "thought": turn.thought}
        extras = {"metadata": {"exit_code": turn.code}}
        events += [
            {"id": n, "source": "agent", "action": "run", "args": arguments},
            {"cause": n, "observation": "run", "content": _worded(turn), "extras": extras},
        ]
    return events


def as_atif(run):
    steps = [{"source": "user", "message": run.task}]
    for turn in run.turns:
        call = {"function_name": "bash_command", "arguments": {"keystrokes": turn.command + "\n"}}
        seen = {"results": [{"content": _worded(turn)}]}
        steps += [
            {"source": "agent", "message": turn.thought, "tool_calls": [call], "observation": seen}
        ]
    return {"schema_version": "ATIF-v1.6", "steps": steps}


def _worded(turn):
    return ("Error: " if turn.code else "") + turn.output


FORMATS = {
    "openai-chat": as_openai_chat,
    "mini-swe-agent": as_mini_swe_agent,
    "swe-agent": as_swe_agent,
    "openhands": as_openhands,
    "atif": as_atif,
}


def save(folder, run, format="openai-chat"):
    folder.mkdir(exist_ok=True)
    path = folder / f"{run.name}.json"
    path.write_text(json.dumps(FORMATS[format](run), indent=1))
    return path


def save_many(folder, count):
    for number in range(count):
        if number % 4 == 3:
            save(folder, research_run(number))
        else:
            save(folder, checking_run(number), list(FORMATS)[number % 5])
    return folder


def small_samples():
    """The twelve public files, without the two large sets beside them."""
    return [outside("trajectories") / name for name in FORMATS]


@cache
def _kingfisher():
    """Its rules take half a second to compile, which is most of a small build."""
    import kingfisher_sdk

    compile_rules = kingfisher_sdk.Rules
    once = cache(lambda paths, **options: compile_rules(list(paths), **options))
    return kingfisher_sdk, lambda paths, **options: once(tuple(paths), **options)


def build(source, folder, *more, assume=True):
    assumed = ["--assume-successful"] * assume
    sources = source if isinstance(source, list) else [source]
    kingfisher, shared_rules = _kingfisher()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kingfisher, "Rules", shared_rules)
        return aptbench("build", *sources, "--output-dir", folder, "--json", *assumed, *more)


def rows(folder, task="*"):
    return [
        row | {"task": f"agent/{path.stem}"}
        for path in sorted(folder.glob(f"{task}.jsonl"))
        for row in json_lines(path.read_text(encoding="utf-8"))
    ]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}
