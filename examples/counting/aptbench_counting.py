"""An extension of each kind: a suite (can the model continue a count?), a tracker and a format."""

import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from aptbench_callback.extensions import Codec, ItemRecord, Key, Request, Suite, bits


class CountingSuite(Suite):
    name = "counting"
    keys = (
        Key.accuracy("counting", task="counting", headline=True, featured=True),
        Key.bits_per_byte("counting_bpb", task="counting", headline=True, featured=True),
    )
    primary_keys = ("counting_bpb",)

    def __init__(self, tokenizer: Any, settings: Any, max_context: int) -> None:
        starts = range(10, 10 + settings.options(self.name).get("questions", 40))
        self.pairs = [(f"{n}, {n + 1}, {n + 2},", f" {n + 3},") for n in starts]
        self.codec = Codec(tokenizer)
        prompts = self.codec.prompts([prompt for prompt, _ in self.pairs])
        golds = [self.codec.continuation(gold) or () for _, gold in self.pairs]
        self.asked = [
            Request(prompt, continuations=(gold,), max_new_tokens=len(gold))
            for prompt, gold in zip(prompts, golds, strict=True)
        ]

    def identity(self) -> Iterator[bytes]:
        yield ascii(self.asked).encode()

    def requests(self) -> list[Request]:
        return self.asked

    def questions(self) -> dict[str, dict[int, str]]:
        return {"counting": {row: prompt for row, (prompt, _) in enumerate(self.pairs)}}

    def run(self, ask: Callable[[list[Request]], list[Any]]) -> list[ItemRecord]:
        records = []
        for row, response in enumerate(ask(self.asked)):
            gold, output = self.pairs[row][1], self.codec.decode(response.generated)
            records.append(
                ItemRecord(
                    suite=self.name,
                    task="counting",
                    row=row,
                    cluster=f"counting {row}",
                    prompt_hash=self.pairs[row][0],
                    gold=gold,
                    output=output,
                    metrics={
                        "correct": output.strip() == gold.strip(),
                        "gold_bits": bits(response.logprobs[0]),
                        "gold_bytes": len(gold.encode()),
                    },
                )
            )
        return records


class JsonLinesTracker:
    def __init__(self, options: dict[str, Any]) -> None:
        self.file = Path(options["path"]).open("w", encoding="utf-8")  # noqa: SIM115

    def log(self, step: int, row: dict[str, float]) -> None:
        print(json.dumps(row), file=self.file, flush=True)

    def close(self) -> None:
        self.file.close()


class NumpyFormat:
    marks = ("weights.npz",)

    def __init__(self, options: dict[str, Any]) -> None:
        self.prefix = options.get("prefix", "")

    def tensors(self, files: Sequence[Path]) -> dict[str, Any]:
        """Under Hugging Face's names."""
        import numpy as np
        import torch

        saved = np.load(files[0], allow_pickle=False)
        return {name.removeprefix(self.prefix): torch.from_numpy(saved[name]) for name in saved}
