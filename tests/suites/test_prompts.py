import json
import shutil
from itertools import count, islice

import pytest
from support import SMOLLM, aptbench, outside, tiny_tokenizer

from aptbench_callback import UsageError
from aptbench_callback.backends.base import Response
from aptbench_callback.config.loading import load_settings
from aptbench_callback.items.item_sets import official_manifest, open_items
from aptbench_callback.items.tasks import PLACEHOLDER, render, render_without_options, short_hash
from aptbench_callback.suites.aptbench.plan import plan_tasks
from aptbench_callback.suites.aptbench.suite import APTBenchSuite
from aptbench_callback.suites.codec import Codec

# The protocol's table, apart from the manifest: the fields of each task, in the template's order.
FIELDS = {
    "env_setup/plan": ["repo_info", "choices"],
    "issue_fix/fix_patch": ["issue_statement", "choices"],
    "issue_fix/plan": ["trajs", "choices"],
    "issue_fix/action": ["trajs"],
    "issue_fix/test_patch": ["problem_statement", "choices"],
    "deepresearch/plan_en": ["query", "trajectory", "choices"],
    "deepresearch/openend_plan_en": ["question", "choices"],
    "deepresearch/openend_citation_en": ["article", "url_content", "choices"],
    "deepresearch/openend_citation_zh": ["article", "url_content", "choices"],
    "deepresearch/openend_quality_en": ["query", "choices"],
    "deepresearch/openend_quality_zh": ["query", "choices"],
}


def plan(window, style="plain", **settings):
    settings = load_settings(settings)
    items = open_items(settings.items, settings.tasks)
    return plan_tasks(items, Codec(tiny_tokenizer(style)), settings, window)


def checkout_with(folder, name, rows):
    shutil.copytree(outside("aptbench/code"), folder / "code", copy_function=shutil.copyfile)
    path = folder / "data" / name / "input_data.jsonl"
    path.parent.mkdir(parents=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(folder)


def test_official_prompts_match_every_reference_hash():
    expected = json.loads(outside("reference/prompt_hashes.json").read_text())
    items = ["--items", outside("aptbench"), "--protocol", "official", "--json"]
    found = {}
    for line in aptbench("items", "prompts", *items).lines:
        found.setdefault(line["task"], []).append(short_hash(line["prompt"]))
    assert sum(map(len, expected.values())) == 2143  # it has none for summ_ans_zh
    assert {task: found[task] for task in expected} == expected


def test_the_manifest_holds_the_pinned_ids():
    lines = outside("reference/blob_ids.txt").read_text().splitlines()
    assert official_manifest().blob_ids == {line.split()[1]: line.split()[0] for line in lines}


@pytest.mark.parametrize("name", FIELDS)
def test_tasks_without_real_rows_work_with_their_real_templates(name, tmp_path):
    gold, output = "B", "B) two"
    if "citation" in name:
        gold, output = ["A", "B"], "B,A) so"
    elif name.endswith("/action"):
        gold, output = "ls", "ls\n```"
    row = {field: f" made-up {field} $CHOICES$\n" for field in FIELDS[name]}
    row |= {"choices": "(A) one\n(B) two", "answer": gold}
    items = open_items(folder := checkout_with(tmp_path, name, [row]), None)
    [task] = items.tasks
    template = items.template(task)
    parts = PLACEHOLDER.split((tmp_path / task.template).read_text(encoding="utf-8"))
    parts[1::2] = [row[field].strip() for field in FIELDS[name]]
    assert len(template.shots) == (2 if "quality" in name else 3)
    assert render(template, items.rows(task)[0], len(template.shots)) == "".join(parts)

    tokenizer = tiny_tokenizer()
    suite = APTBenchSuite(tokenizer, load_settings({"items": folder}), 4096)
    said = tokenizer.encode(output)
    [record] = suite.run(
        lambda asked: [Response(said, [[-1.0] * len(c) for c in r.continuations]) for r in asked]
    )
    assert record.metrics["correct"] == 1
    assert ("gold_bits" in record.metrics) == ("citation" not in name and "quality" not in name)


def test_either_name_of_the_renamed_folder_is_found(tmp_path):
    folder = checkout_with(tmp_path, "issue_fix/tool_call", [{"trajs": "x", "answer": "ls"}])
    assert [task.name for task in open_items(folder, None).tasks] == ["issue_fix/action"]


def test_an_edited_checkout_is_not_called_official(tmp_path):
    folder = checkout_with(tmp_path, "issue_fix/action", [{"trajs": "x", "answer": "ls"}])
    assert "not APTBench scores" in open_items(folder, None).manifest.note
    assert open_items(str(outside("aptbench")), None).manifest.name == "official"


def test_a_preset_takes_what_a_partial_checkout_has():
    lines = aptbench(
        "items", "list", "--items", outside("aptbench"), "--config=small", "--json"
    ).lines
    assert len(lines) == 3


def test_golds_that_are_no_letters_are_refused(tmp_path):
    row = {"repo_info": "x", "choices": "(A) one (B) two", "answer": 0}
    with pytest.raises(UsageError, match="no row's gold"):
        plan(4096, items=checkout_with(tmp_path, "env_setup/plan", [row]))


def test_the_bare_prompt_has_no_shots_options_or_bracket():
    items = open_items(str(outside("aptbench")), ["env_setup/error"])
    [task] = items.tasks
    item = items.rows(task)[0]
    bare = render_without_options(items.template(task), item)
    assert bare.endswith(f"{item.values['ISSUE_BODY']}\nThe correct execution plan is")
    assert bare.count("Request: ") == 1


@pytest.mark.slow
def test_fit_counts_match_the_protocol(caplog):
    items = ["--items", outside("aptbench"), "--model", SMOLLM, "--limit=1", "--json"]
    lines = aptbench("items", "list", *items, "--max-context=2048").lines
    assert "41 of 417 rows fit the window for planning," in caplog.text
    assert "for atomic," not in caplog.text
    assert [line["fit"] for line in lines[1:]] == [76, 194, 41, 82, 23]


@pytest.mark.slow
@pytest.mark.parametrize("window", [150, 230, 300, 512])
def test_fit_keeps_as_many_first_shots_as_the_window_holds(window):
    items, tokenizer = open_items("builtin", None), tiny_tokenizer("bos")
    for task_plan in plan(window, "bos", items="builtin"):
        template, budget = items.template(task_plan.task), task_plan.task.budget
        for planned in task_plan.items:
            prompts = [tokenizer.encode(render(template, planned.fit.item, n)) for n in range(3)]
            fitting = [prompt for prompt in prompts if len(prompt) + budget <= window]
            if fitting:
                assert planned.requests["prompt"].prompt.tolist() == fitting[-1]
            else:
                assert f"the window is {window}" in planned.fit.skips["accuracy"]
            for request in planned.requests.values():
                longest = max([request.max_new_tokens, *map(len, request.continuations)])
                assert len(request.prompt) + longest <= window


def test_official_drops_no_shot_to_make_an_item_fit():
    [task] = plan(200, items="builtin", tasks="terminal/plan", protocol="official")
    assert (task.fit_accuracy, task.fit_bpb) == (0, 22)


def test_only_official_cuts_a_prompt_and_only_past_120000_tokens(tmp_path):
    rows = [{"trajs": "start " + "~" * 130_000 + " end", "answer": "ls"}]
    folder = checkout_with(tmp_path, "issue_fix/action", rows)
    [official] = plan(125_000, items=folder, protocol="official")
    prompt = official.items[0].requests["prompt"].prompt
    assert len(prompt) == pytest.approx(120_000, abs=3)
    assert (
        tiny_tokenizer().decode(prompt[-40:].tolist()).endswith("end\nThe next command:\n```bash\n")
    )
    [fit] = plan(125_000, items=folder)
    assert fit.items[0].requests == {}


def long_log(characters):
    lines = (f"line {n * 7919} of the log: {'ok' if n % 3 else 'é failed'}\n" for n in count())
    return "".join(islice(lines, characters // 25))[:characters]


@pytest.mark.parametrize("protocol", ["fit", "official"])
@pytest.mark.parametrize("field", ["repo_info", "choices"])
def test_a_10_mb_row_is_skipped_without_tokenising_it(tmp_path, protocol, field):
    row = {"repo_info": "x", "choices": "(A) one (B) two", "answer": "B"}
    folder = checkout_with(tmp_path, "env_setup/plan", [row | {field: row[field] + "x" * 10**7}])
    settings = load_settings({"items": folder, "protocol": protocol})
    codec, lengths = Codec(tiny_tokenizer()), []

    class Counting(Codec):
        def prompts(self, texts):
            lengths.extend(map(len, texts))
            return codec.prompts(texts)

        def continuation(self, text):
            lengths.append(len(text))
            return codec.continuation(text)

    [task] = plan_tasks(open_items(folder, None), Counting(tiny_tokenizer()), settings, 4096)
    [planned] = task.items
    assert not planned.requests
    assert planned.fit.skips["accuracy"].startswith("needs at least ")
    assert max(lengths) < 100_000


@pytest.mark.slow
@pytest.mark.parametrize("style", ["bos", "sentencepiece"])
def test_official_cuts_a_very_long_row_as_if_it_had_read_all_of_it(tmp_path, style):
    rows = [{"trajs": long_log(1_050_000), "answer": "ls"}]
    items = open_items(folder := checkout_with(tmp_path, "issue_fix/action", rows), None)
    [task], tokenizer = items.tasks, tiny_tokenizer(style)
    whole = tokenizer.encode(render(items.template(task), items.rows(task)[0], 3))
    expected = tokenizer.decode(whole[:60_000] + whole[-60_000:], skip_special_tokens=True)
    [planned] = plan(131_072, style, items=folder, protocol="official")[0].items
    assert planned.cut_prompt == expected
    assert planned.requests["prompt"].prompt.tolist() == tokenizer.encode(expected)


def test_a_limit_is_nested_spread_over_clusters_and_among_rows_that_fit():
    def picked(limit):
        where = {"items": str(outside("aptbench")), "tasks": "env_setup/action", "rows": "0:300"}
        [task] = plan(512, limit=limit, **where)
        assert 40 < task.fit_accuracy < 300
        assert all(item.fit.has_accuracy for item in task.items)
        return {item.fit.item.row: item.fit.item.cluster for item in task.items}

    small, large = picked(12), picked(40)
    assert (len(small), len(large)) == (12, 40)
    assert small.keys() < large.keys()
    assert len(set(small.values())) == 12
