"""Whatever a user's file holds, it is read rightly, or refused with its name."""

import json

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from trajectories import FORMATS, coding_run

from aptbench_callback import UsageError
from aptbench_callback.config.loading import load_settings
from aptbench_callback.config.settings import Settings, walk
from aptbench_callback.items.tasks import Task, read_rows, read_template, render
from aptbench_callback.trajectories.files import Unreadable, read_runs
from aptbench_callback.trajectories.successful_runs import Outcomes

TASK = Task(
    name="a/b",
    ability="action",
    domain="swe",
    answer="command",
    template="t",
    rows="r",
    fields={"PLAN": "plan"},
)
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8)
VALUES = SCALARS | st.lists(SCALARS, max_size=2) | st.dictionaries(st.text(max_size=3), SCALARS)
SAVING = st.tuples(st.sampled_from(["", "\ufeff"]), st.sampled_from(["\n", "\r\n"]))


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("any") / "file"


def save(path, text, saving=("", "\n")):
    mark, line_end = saving
    path.write_bytes((mark + text.replace("\n", line_end)).encode())
    return path


@pytest.mark.slow
@given(st.lists(st.tuples(st.text(), st.text()), min_size=1, max_size=3), SAVING, st.booleans())
def test_any_text_in_a_row_reaches_the_prompt_as_it_is(path, rows, saving, escaped):
    lines = [
        json.dumps({"Plan": plan, "answer": gold}, ensure_ascii=escaped) for plan, gold in rows
    ]
    template = read_template(TASK, save(path, "Do:\nshot\n\nDo:\n$PLAN$\nRun:", saving))
    items = read_rows(TASK, save(path, "\n\n".join(lines), saving))
    assert [(render(template, item, 1), item.gold) for item in items] == [
        (f"Do:\nshot\n\nDo:\n{plan.strip()}\nRun:\n", gold.strip()) for plan, gold in rows
    ]


@given(st.binary(max_size=20) | st.text('{}[]":,\n $PLAN-&*!1', max_size=30).map(str.encode))
def test_any_bytes_are_read_or_refused_with_a_cause(path, content):
    path.write_bytes(content)
    for read in (lambda: read_rows(TASK, path), lambda: read_template(TASK, path)):
        try:
            assert read()
        except UsageError as error:
            assert str(path) in str(error)
    try:
        assert load_settings(path) == Settings()
    except UsageError as error:
        assert str(path) in str(error) or "is not a setting" in str(error)


@settings(max_examples=200)
@given(st.sampled_from([name for name, _ in walk()]), VALUES, SAVING)
def test_any_value_of_a_setting_is_refused_by_name_or_survives_being_stored(
    path, name, value, saving
):
    try:
        loaded = load_settings(save(path, yaml.safe_dump({name: value}), saving))
    except UsageError as error:
        assert name.rpartition(".")[2] in str(error) or "early_stop" in str(error)
    else:
        assert load_settings(json.loads(json.dumps(loaded.model_dump()))) == loaded


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("limit: " + "[" * 100_000, "nested too deeply"),
        ("#" * (1 << 20) + "\n", "limit of 1 MiB"),
        ("limit: 4\nsidecar:\n\tdevices: 1", "line 3 is not valid YAML"),
        ("limit: " + "9" * 5000, "4300 digits"),
        ("# limt: 3\nlimt: 4", "file, line 2: limt is not a setting"),
        ("limit: 4\nsidecar:\n  Restarts: many", "file, line 3: sidecar.restarts"),
    ],
    ids=["deep", "large", "tab", "long number", "typo", "type"],
)
def test_a_config_past_a_limit_is_refused(path, text, cause):
    with pytest.raises(UsageError, match=cause):
        load_settings(save(path, text))


def test_a_row_that_is_nested_too_deeply_is_refused(path):
    with pytest.raises(UsageError, match="line 1: nested past"):
        read_rows(TASK, save(path, "[" * 100_000))


def places(content):
    """Each container within, and a key of it."""
    for key in content if isinstance(content, dict) else range(len(content)):
        yield content, key
        if isinstance(content[key], dict | list):
            yield from places(content[key])


@settings(max_examples=300)
@given(st.sampled_from(sorted(FORMATS)), st.data(), VALUES, SAVING)
def test_a_trajectory_with_any_value_changed_is_read_as_text_or_left_out(
    path, name, data, value, saving
):
    content = FORMATS[name](coding_run(1))
    owner, key = data.draw(st.sampled_from(list(places(content))))
    owner[key] = value
    runs = list(read_runs(save(path, json.dumps(content, indent=1), saving)))
    assert runs
    for run in runs:
        if isinstance(run, Unreadable):
            assert run.cause
            continue
        texts = [run.task, *(t for s in run.steps for t in (s.action, s.thought, s.observation))]
        assert all(isinstance(text, str) for text in texts)


OUTCOME_NAMES = st.sampled_from(["resolved", "resolved_ids", "unresolved_ids", "instance_id", "a"])
OUTCOMES = st.recursive(
    SCALARS, lambda v: st.lists(v) | st.dictionaries(OUTCOME_NAMES, v), max_leaves=5
)


@given(OUTCOMES.map(json.dumps) | st.text('ab,;\t\n"#{[', max_size=12), SAVING)
def test_any_outcomes_are_refused_by_name_or_never_pass_a_run_that_they_omit(path, text, saving):
    [run] = read_runs(save(path, json.dumps(FORMATS["atif"](coding_run(1)))))
    try:
        outcomes = Outcomes([save(path, text, saving)], assume_successful=False)
    except UsageError as error:
        assert str(path) in str(error)
    else:
        assert outcomes.objection(run, path)
