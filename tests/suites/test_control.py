import pytest
from support import ROOT, aptbench, save_checkpoint, tiny_model, tiny_tokenizer

from aptbench_callback import UsageError
from aptbench_callback.config.loading import load_settings
from aptbench_callback.evaluation.plan import EvalPlan
from aptbench_callback.suites.registry import check_settings

PROSE, CODE = ROOT / "LICENSE", ROOT / "examples/counting/aptbench_counting.py"


def test_named_files_are_scored_apart_without_items_and_can_be_netted(tmp_path):
    def evaluate(name, seed, *controls):
        model = save_checkpoint(tmp_path / f"model-{seed}", tiny_model(seed=seed))
        flags = ["--items=none", "--backend=transformers", *(f"--control={c}" for c in controls)]
        [line] = aptbench("eval", model, "--output-dir", tmp_path / name, *flags, "--json").lines
        return line["scores"]

    a, b = (
        evaluate(name, seed, f"prose={PROSE}", f"code={CODE}") for seed, name in enumerate("ab")
    )
    assert list(a) == ["control/prose_bpb", "control/code_bpb"]
    assert evaluate("alone", 0, CODE) == {"control_bpb": pytest.approx(a["control/code_bpb"])}
    assert aptbench("compare", tmp_path / "a", tmp_path / "b").code == 0
    assert "control/code_bpb" in aptbench("show", tmp_path / "a").out
    assert a != b


def test_the_fingerprint_follows_names_and_texts_but_not_their_order():
    def fingerprint(control):
        settings = load_settings({"items": "none", "control": control})
        return EvalPlan(settings, 512, tiny_tokenizer(), 512).method("", "").control

    both = fingerprint({"a": PROSE, "b": CODE})
    assert both == fingerprint({"b": CODE, "a": PROSE})
    assert len({both, fingerprint({"a": CODE, "b": PROSE}), fingerprint(PROSE)}) == 3


def test_every_file_and_the_stop_key_are_checked_before_training(tmp_path):
    (empty := tmp_path / "empty.txt").write_text("\ufeff \r\n")
    with pytest.raises(UsageError, match=r"empty\.txt holds no text"):
        check_settings(load_settings({"items": "none", "control": {"a": PROSE, "b": empty}}))
    rule = {"rule": "target", "target": 1, "key": "control_bpb"}
    with pytest.raises(UsageError, match="Did you mean control/a_bpb"):
        check_settings(
            load_settings({"items": "none", "control": {"a": PROSE}, "early_stop": rule})
        )
    with pytest.raises(UsageError, match="items=none leaves nothing to score"):
        check_settings(load_settings({"items": "none"}))
