"""Each family, trained by a real Trainer, gets the bits of a plain pass through the live model."""

import copy
import math

import pytest
import torch
from families import FAMILIES, WINDOW, family_model, family_tokenizer
from support import (
    aptbench,
    assert_same_records,
    flags,
    show,
    tiny_model,
    tiny_tokenizer,
    tiny_trainer,
)
from tokenizers import normalizers
from transformers import GPT2TokenizerFast, PreTrainedTokenizerFast

from aptbench_callback import APTBenchCallback, UsageError
from aptbench_callback.items.item_sets import open_items
from aptbench_callback.items.tasks import render
from aptbench_callback.weights.tokenizer import load_tokenizer, save_tokenizer

COMMANDS = {"items": "builtin", "tasks": ["terminal/command"], "limit": 2}


@torch.no_grad()
def assert_plain_bits(result, model, tokenizer):
    items = open_items("builtin", COMMANDS["tasks"])
    [task] = items.tasks
    assert (result["status"], len(result["items"])) == ("ok", 2), result
    for record in result["items"]:
        item = items.rows(task)[record["row"]]
        prompt = tokenizer.encode(render(items.template(task), item, record["shots"]))
        gold = tokenizer.encode(f"{item.gold}\n", add_special_tokens=False)
        assert record["prompt_tokens"] == len(prompt) > WINDOW // 4  # beyond YaRN's first length
        logits = model.eval()(input_ids=torch.tensor([prompt + gold])).logits
        logprobs = logits[0, len(prompt) - 1 : -1].log_softmax(-1)[range(len(gold)), gold]
        assert record["gold_bits"] == pytest.approx(-logprobs.sum().item() / math.log(2), abs=0.01)


@pytest.mark.slow
@pytest.mark.parametrize(
    "family",
    [pytest.param(f, marks=[pytest.mark.hub] * (f in ("llama", "qwen2"))) for f in FAMILIES],
)
def test_a_live_trainer_and_its_checkpoint_give_the_bits_of_a_plain_pass(family, tmp_path):
    model, tokenizer = family_model(family), family_tokenizer(family)
    callback = APTBenchCallback(COMMANDS, tokenizer=tokenizer, backend="transformers")
    tiny_trainer(tmp_path, [callback], steps=2, model=model).train()
    first, last = show(tmp_path / "aptbench")  # the second is loaded into the warm model
    assert_plain_bits(first, family_model(family), tokenizer)
    assert_plain_bits(last, model, tokenizer)

    for part in (model, tokenizer):
        part.save_pretrained(saved := tmp_path / "saved")
    arguments = [
        *flags(COMMANDS),
        "--backend=transformers",
        "--output-dir",
        saved / "run",
        "--json",
    ]
    assert_same_records(*aptbench("eval", saved, *arguments).lines, last)


@pytest.mark.slow
def test_a_schedule_free_run_is_scored_as_trainer_evaluates_it_and_trains_the_same(tmp_path):
    def train(callbacks):
        options = {"optim": "schedule_free_adamw", "lr_scheduler_type": "constant"}
        trainer = tiny_trainer(tmp_path, callbacks, steps=3, **options)
        trainer.train()
        return trainer

    watched, plain = train([APTBenchCallback(COMMANDS, every_steps=1)]), train([])
    assert all(map(torch.equal, watched.model.parameters(), plain.model.parameters()))
    plain.evaluate()
    assert not torch.equal(watched.model.lm_head.weight, plain.model.lm_head.weight)
    assert_plain_bits(show(tmp_path / "aptbench")[-1], plain.model, tiny_tokenizer())


@pytest.mark.parametrize("kind", ["llama", "qwen2", "gemma2"])
def test_a_tokenizer_is_loaded_as_it_was_saved_whatever_the_model_and_its_class(kind, tmp_path):
    tiny_tokenizer().backend_tokenizer.model.save(str(tmp_path))
    tokenizer = GPT2TokenizerFast.from_pretrained(tmp_path)
    tokenizer.backend_tokenizer.normalizer = normalizers.Lowercase()  # which its class lacks
    tiny_model(kind).config.save_pretrained(saved := tmp_path / "saved")
    tokenizer.save_pretrained(saved)
    text = "Run PIP install 2024 times"
    assert tokenizer.encode(text) == tokenizer.encode(text.lower())
    assert load_tokenizer(saved, False).encode(text) == tokenizer.encode(text)


def test_describing_a_tokenizer_leaves_its_settings_alone(tmp_path):
    tokenizer = copy.deepcopy(tiny_tokenizer())
    tokenizer.backend_tokenizer.enable_truncation(5)
    save_tokenizer(tokenizer, tmp_path)
    assert tokenizer.backend_tokenizer.truncation["max_length"] == 5
    assert len(load_tokenizer(tmp_path, False).encode("word " * 9)) > 5


@pytest.mark.slow
def test_a_tokenizer_that_the_sidecar_cannot_reproduce_is_refused_before_the_first_step(tmp_path):
    class Shouting(PreTrainedTokenizerFast):
        def _encode_plus(self, text, *arguments, **options):
            return super()._encode_plus(text.upper(), *arguments, **options)

    tokenizer = Shouting(tokenizer_object=tiny_tokenizer().backend_tokenizer)
    trainer = tiny_trainer(tmp_path, [APTBenchCallback(COMMANDS, tokenizer=tokenizer)])
    with pytest.raises(UsageError, match="encodes text differently"):
        trainer.train()
    assert trainer.state.global_step == 0
