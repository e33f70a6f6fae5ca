import pytest
import wandb_file
from support import aptbench, assert_same_records, flags, launch, outside, show

STEPS = (2, 4, 6)
ABILITIES = ("planning", "action", "atomic")


def assert_example_scores_its_checkpoints(script, folder, loss, *settings, environment=None):
    """Runs an example on two ZeRO-3 ranks, on official items. `loss` is its W&B key and axis."""
    items = {
        "items": outside("aptbench"),
        "tasks": ["env_setup/*", "deepresearch/plan_zh"],
        "rows": "0:40",
        "limit": 2,
        "dtype": "float32",
    }
    given = [f"{name}={','.join(v) if name == 'tasks' else v}" for name, v in items.items()]
    options = ["--output-dir", folder, "--steps=6", "--every=2", "--wandb"]
    launch(script, *options, *given, "mode=blocking", *settings, ranks=2, environment=environment)
    results = {result["step"]: result for result in show(folder)}
    assert [(step, r["status"]) for step, r in results.items()] == [(s, "ok") for s in (0, *STEPS)]
    for step in STEPS:
        saved = [folder / f"checkpoint-{step}", "--output-dir", folder / "saved", "--json"]
        [expected] = aptbench("eval", *saved, *flags(items), "--backend=transformers").lines
        assert_same_records(results[step], expected)
        with pytest.raises(AssertionError):  # so weights that were not swapped would fail
            assert_same_records(results[step - 2], expected)

    [file] = wandb_file.files(folder)
    key, axis = loss
    assert [row[axis] for row in wandb_file.rows(file) if key in row] == [1, 2, 3, 4, 5, 6]
    for name in (*ABILITIES, *(f"{ability}_bpb" for ability in ABILITIES)):
        expected = [(step, result["scores"][name]) for step, result in results.items()]
        assert wandb_file.curve(file, f"aptbench/{name}") == expected
    return results
