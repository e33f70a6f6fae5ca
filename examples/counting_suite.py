"""A suite in one file: can the model continue a count? Copy it to aptbench_callback/suites/."""

from collections.abc import Iterator
from typing import Any

from aptbench_callback.backends.base import Request
from aptbench_callback.config.settings import Settings
from aptbench_callback.store.results import ItemRecord
from aptbench_callback.suites.base import Ask, Key, Suite, bits
from aptbench_callback.suites.codec import Codec

QUESTIONS = [(f"{n}, {n + 1}, {n + 2},", f" {n + 3},") for n in range(10, 90, 2)]


class CountingSuite(Suite):
    name = "counting"
    keys = (
        Key.accuracy("counting", task="counting", headline=True, featured=True),
        Key.bits_per_byte("counting_bpb", task="counting", headline=True, featured=True),
    )
    primary_keys = ("counting_bpb",)

    @classmethod
    def enabled(cls, settings: Settings) -> bool:
        return True

    def __init__(self, tokenizer: Any, settings: Settings, window: int) -> None:
        self.codec = Codec(tokenizer)
        prompts = self.codec.prompts([prompt for prompt, _ in QUESTIONS])
        golds = [self.codec.continuation(gold) or () for _, gold in QUESTIONS]
        self.asked = [
            Request(prompt, continuations=(gold,), max_new_tokens=len(gold))
            for prompt, gold in zip(prompts, golds, strict=True)
        ]

    def identity(self) -> Iterator[bytes]:
        yield ascii(self.asked).encode()

    def requests(self) -> list[Request]:
        return self.asked

    def questions(self) -> dict[str, dict[int, str]]:
        return {"counting": {row: prompt for row, (prompt, _) in enumerate(QUESTIONS)}}

    def run(self, ask: Ask) -> list[ItemRecord]:
        records = []
        for row, response in enumerate(ask(self.asked)):
            gold, output = QUESTIONS[row][1], self.codec.decode(response.generated)
            records.append(
                ItemRecord(
                    suite=self.name,
                    task="counting",
                    row=row,
                    cluster=f"counting {row}",
                    prompt_hash=QUESTIONS[row][0],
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
