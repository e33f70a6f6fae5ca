"""In every suite, bits are divided by the bytes that the scored tokens spell."""

import copy
import json
import math
import unicodedata
from random import Random

import pytest
from support import tiny_tokenizer
from tokenizers import Regex, Tokenizer, normalizers
from trajectories import Run, Turn, as_openai_chat
from transformers import ByT5Tokenizer, PreTrainedTokenizerFast

from aptbench_callback.backends.base import Response
from aptbench_callback.config.loading import load_settings
from aptbench_callback.evaluation.plan import fingerprint
from aptbench_callback.suites.codec import ByteCounter, Codec
from aptbench_callback.suites.registry import enabled_suites

PIECES = ["pip", "Make", " ", "    ", "\n", "\t", " , ", " n't", "é", "e\u0301", "Ａ", "好", "</s>"]
# Each normalizer, and the same in Python.
LOSSES = {
    "spaces": (
        normalizers.Replace(Regex(" +"), " "),
        lambda text: " ".join(filter(None, text.split(" "))),
    ),
    "unicode": (normalizers.NFKC(), lambda text: unicodedata.normalize("NFKC", text)),
    "case": (normalizers.Lowercase(), str.lower),
    "letter": (normalizers.Replace("e", ""), lambda text: text.replace("e", "")),
}
SUITES = ["aptbench", "control", "trajectories", "ladder"]


def random_text(rng, pieces=PIECES):
    return f"x{''.join(rng.choices(pieces, k=12))}x"


def lossy(name):
    tokenizer = copy.deepcopy(tiny_tokenizer())
    tokenizer.backend_tokenizer.normalizer = LOSSES[name][0]
    return tokenizer


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("texts"), Random(0)
    (folder / "control").write_text("".join(random_text(rng) for _ in range(99)), encoding="utf-8")
    turns = [Turn(*(random_text(rng) for _ in range(3))) for _ in range(9)]
    (folder / "run").write_text(json.dumps(as_openai_chat(Run("a", "Go.", turns)) | {"reward": 1}))
    own = {
        "aptbench": {"items": "builtin", "tasks": ["terminal"]},
        "control": {"control": folder / "control"},
        "trajectories": {"trajectories": [str(folder / "run")]},
        "ladder": {"ladder": True},
    }
    common = {"items": "none", "likelihood_only": True, "limit": 2}
    return {name: load_settings(common | given) for name, given in own.items()}


def prepared(settings, tokenizer):
    [suite] = enabled_suites(settings)
    return suite(tokenizer, settings, 8192)


def bits_per_byte(suite, tokenizer):
    """Of each item, for a model that needs one bit for each byte of a byte-level token."""

    def logprobs(tokens):
        return [-math.log(2) * len(piece) for piece in tokenizer.convert_ids_to_tokens(tokens)]

    def ask(requests):
        return [Response([], [*map(logprobs, request.continuations)]) for request in requests]

    records = suite.run(ask)
    return [
        bits / record.metrics[name.replace("_bits", "_bytes")]
        for record in records
        for name, bits in record.metrics.items()
        if name.endswith("_bits")
    ]


@pytest.mark.parametrize("loss", [None, *LOSSES])
@pytest.mark.parametrize("name", SUITES)
def test_a_bit_for_each_spelled_byte_scores_one(settings, name, loss):
    tokenizer = lossy(loss) if loss else tiny_tokenizer()
    scores = bits_per_byte(prepared(settings[name], tokenizer), tokenizer)
    assert scores
    assert scores == pytest.approx([1] * len(scores))


@pytest.mark.parametrize("name", SUITES)
def test_the_fingerprint_moves_and_the_log_warns_only_where_bytes_are_lost(
    settings, name, monkeypatch
):
    tokenizers = tiny_tokenizer(), lossy("letter")
    suites = [prepared(settings[name], tokenizer) for tokenizer in tokenizers]
    warned = [any("tokenizer changes" in line for line in suite.warnings) for suite in suites]
    assert warned == [False, True]
    monkeypatch.setattr(ByteCounter, "lost", lambda *_: 0)  # divides by the text's own bytes
    uncorrected = [prepared(settings[name], tokenizer) for tokenizer in tokenizers]
    same = [fingerprint(a) == fingerprint(b) for a, b in zip(suites, uncorrected, strict=True)]
    assert same == [True, False]


@pytest.mark.parametrize("loss", LOSSES)
def test_tokens_spell_the_normalised_text(loss):
    codec, rng = Codec(lossy(loss)), Random(1)
    for text in (random_text(rng) for _ in range(100)):
        assert codec.spelled(codec.continuation(text)) == LOSSES[loss][1](text)


@pytest.mark.parametrize("style", ["plain", "bos", "sentencepiece", "python"])
def test_a_lossless_tokenizer_spells_any_text(style):
    codec, rng = Codec(ByT5Tokenizer() if style == "python" else tiny_tokenizer(style)), Random(2)
    pieces = ["pip", " ", "    ", "\n", " , ", " n't", " ."]
    for text in ("".join(rng.choices(pieces, k=6)) for _ in range(100)):
        assert codec.spelled(codec.continuation(text)) == text


@pytest.mark.parametrize("declared", [True, False])
def test_an_unknown_token_never_stands_for_other_text(declared):
    tokenizer = tiny_tokenizer("sentencepiece")
    if not declared:
        bare = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=bare)
    codec = Codec(tokenizer)
    spelled = [bool(codec.continuation(text)) for text in ("a <unk>", "a 好", "<unk> 好")]
    assert spelled == [True, False, False]


def test_ids_of_padded_embeddings_say_nothing():
    codec = Codec(ByT5Tokenizer())
    tokens = [511, *codec.continuation("ls\n"), 384]
    assert codec.decode(tokens) == "ls\n"
    assert not codec.stop("command").settled([511])
