import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rouge import Rouge as ReferenceRouge
from support import json_lines, outside, tiny_tokenizer

from aptbench_callback.items.item_sets import open_items
from aptbench_callback.suites.aptbench.answers import (
    Rouge,
    extract,
    is_correct,
    is_settled,
    split_options,
)

KINDS = st.sampled_from(["letter", "command", "phrase", "letter set"])
OUTPUTS = st.text("AB x*()];,\n\r\u3000", max_size=8)


def test_extraction_matches_the_reference():
    cases = json_lines(outside("reference/extraction.jsonl").read_text(encoding="utf-8"))
    assert len(cases) == 48
    for case in cases:
        gold = ",".join(case["gold"]) if case["kind"] == "letter set" else case["gold"]
        prediction = extract(case["kind"], case["output"])
        assert prediction == case["prediction"], case
        assert is_correct(case["kind"], prediction, gold) == case["correct"], case


@settings(max_examples=1500)
@given(KINDS, OUTPUTS, OUTPUTS)
def test_stopping_early_never_changes_a_prediction(kind, output, more):
    if is_settled(kind, output):
        assert extract(kind, output + more) == extract(kind, output)


@pytest.mark.parametrize(
    ("kind", "output", "settled"),
    [
        ("command", "ls\n", True),
        ("command", "\n", False),
        ("command", "ls;pwd\n", False),
        ("command", "ls;pwd\nx", True),
        ("letter", "B)", True),
        ("letter", "B\n", False),
        ("phrase", "York]", True),
    ],
)
def test_generation_stops_as_soon_as_it_can(kind, output, settled):
    assert is_settled(kind, output) == settled


def test_options_split_at_labels_in_order():
    assert split_options("(A) use f(B) or (C) x\n(B) no (A) here (C) last") == {
        "A": "use f(B) or (C) x",
        "B": "no (A) here",
        "C": "last",
    }


def test_real_rows_split_into_their_known_options():
    items = open_items(str(outside("aptbench")), ["env_setup/error", "issue_fix/locate"])
    error, locate = map(items.rows, items.tasks)
    counts = [len(split_options(item.values["CHOICES"])) for item in error]
    assert {count: counts.count(count) for count in counts} == {7: 104, 4: 38, 6: 5}
    goldless = [i.row for i in locate if i.gold not in split_options(i.values["CHOICES"])]
    assert goldless == [8, 36, 40, 54, 113, 140, 141, 185, 204, 275]


def test_rouge_handles_chinese_and_no_prediction():
    rouge = Rouge(None)
    assert rouge.score("纽伦堡的名歌手", "纽伦堡的名歌手") == 1
    assert rouge.score("纽伦堡", "纽伦堡的名歌手") == pytest.approx(0.6)
    assert rouge.score("new York", "New York City") == pytest.approx(0.8)
    assert rouge.score(None, "None") == 0


def test_rouge_equals_the_reference_package_given_its_tokenizer(tmp_path):
    tokenizer = tiny_tokenizer("bos")
    tokenizer.save_pretrained(tmp_path)
    ours = Rouge(tmp_path / "tokenizer.json")
    texts = st.text("the an.U1纽堡,", min_size=1, max_size=12).map(str.strip).filter(bool)

    @settings(max_examples=300)
    @given(texts, texts)
    def agree(prediction, gold):
        joined = [" ".join(tokenizer.tokenize(text)) for text in (prediction, gold)]
        try:
            expected = ReferenceRouge(["rouge-1"]).get_scores(*joined)[0]["rouge-1"]["f"]
        except ValueError:  # nothing but full stops, which the reference scores 0
            expected = 0
        assert ours.score(prediction, gold) == pytest.approx(expected, abs=1e-6)

    agree()
