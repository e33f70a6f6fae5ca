"""Whatever a user's file holds, it is read rightly, or refused with its name."""

import json
from dataclasses import asdict

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from aptbench_callback import UsageError
from aptbench_callback.records.config import load_settings
from aptbench_callback.records.settings import Settings, walk
from aptbench_callback.records.tasks import Task, read_rows, read_template
from aptbench_callback.scoring.prompts import render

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


@given(st.lists(st.tuples(st.text(), st.text()), min_size=1, max_size=3), SAVING, st.booleans())
def test_any_text_in_a_row_reaches_the_prompt_as_it_is(path, rows, saving, escaped):
    lines = [
        json.dumps({"Plan": plan, "answer": gold}, ensure_ascii=escaped) for plan, gold in rows
    ]
    template = read_template(TASK, save(path, "Do:\nshot\n\nDo:\n$PLAN$\nRun:", saving))
    items = read_rows(TASK, save(path, "\n\n".join(lines), saving))
    assert [(render(template, item, 1), item.gold) for item in items] == [
        (f"Do:\nshot\n\nDo:\n{plan.strip()}\nRun:\n", gold) for plan, gold in rows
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
@given(st.sampled_from([name for name, _, _ in walk(Settings())]), VALUES, SAVING)
def test_any_value_of_a_setting_is_refused_by_name_or_survives_being_stored(
    path, name, value, saving
):
    try:
        loaded = load_settings(save(path, yaml.safe_dump({name: value}), saving))
    except UsageError as error:
        assert name.rpartition(".")[2] in str(error) or "early_stop" in str(error)
    else:
        assert load_settings(json.loads(json.dumps(asdict(loaded)))) == loaded


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("limit: " + "[" * 100_000, "limit of 32 levels"),
        ("#" * (1 << 20) + "\n", "limit of 1 MiB"),
        ("limit: 4\nsidecar:\n\tdevices: 1", "line 3 is not valid YAML"),
        ("limit: " + "9" * 5000, "4300 digits"),
    ],
    ids=["deep", "large", "tab", "long number"],
)
def test_a_config_past_a_limit_is_refused(path, text, cause):
    with pytest.raises(UsageError, match=cause):
        load_settings(save(path, text))


def test_a_row_that_is_nested_too_deeply_is_refused(path):
    with pytest.raises(UsageError, match="line 1: nested past"):
        read_rows(TASK, save(path, "[" * 100_000))
