"""The ladder as a suite: episodes advance together, one batch of requests a step."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import TYPE_CHECKING

from aptbench_callback.backends.base import Request, Response
from aptbench_callback.base.errors import UsageError
from aptbench_callback.config.settings import Settings
from aptbench_callback.items.tasks import short_hash
from aptbench_callback.store.results import ItemRecord, Score
from aptbench_callback.suites.base import BPB, Ask, Suite, SuiteTable, bits
from aptbench_callback.suites.codec import ByteCounter, Codec
from aptbench_callback.suites.ladder.episode import Episode, Failure
from aptbench_callback.suites.ladder.scores import (
    FEWEST_EPISODES,
    KEYS,
    LADDER,
    NOTE,
    RELIABLE_TIER,
    score_ladder,
    tier_key,
    tier_table,
)
from aptbench_callback.suites.ladder.tiers import SPARE_STEPS, TIERS, Problem, Turn, problem_at
from aptbench_callback.suites.ladder.transcript import (
    ChatTranscript,
    PlainTranscript,
    Transcript,
    as_text,
    ladder_preamble,
)

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Raise this whenever the tools, a rule or the checker would judge the same actions otherwise.
_RULES_VERSION = 1
_DEFAULT_EPISODES = 50
_SPARE_TOKENS_A_LINE = 16


@dataclass(frozen=True)
class _Row:
    tier: int
    number: int
    problem: Problem
    prompt_hash: str
    golds: list[Request]  # each of the solver's actions, after the solver's earlier turns
    lost_bytes: int  # of those actions, which their tokens do not spell
    line_tokens: int
    tokens: int  # the most that the episode may take. No window changes this, or so any score.


class LadderSuite(Suite):
    name = LADDER
    order = 10
    keys = KEYS
    primary_keys = (LADDER + BPB,)
    note = NOTE

    @classmethod
    def enabled(cls, settings: Settings) -> bool:
        return settings.ladder

    @classmethod
    def expected_keys(cls, settings: Settings) -> list[str]:
        return [key.name for key in KEYS if key.name.endswith(BPB) or not settings.likelihood_only]

    @classmethod
    def table(cls, scores: Mapping[str, Score]) -> SuiteTable:
        return tier_table(scores)

    @classmethod
    def detail(cls, name: str, scores: Mapping[str, Score]) -> str:
        tiers = [f"{t}: {scores[tier_key(t)].value:.0f}" for t in TIERS if tier_key(t) in scores]
        return f"tier {', '.join(tiers)}" if name == LADDER else ""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", settings: Settings, window: int):
        self._codec = codec = Codec(tokenizer)
        self._counter = ByteCounter(codec)
        self._chat, self._plays = settings.chat, not settings.likelihood_only
        self._transcript: Transcript = (
            ChatTranscript(codec, tokenizer) if settings.chat else PlainTranscript(codec)
        )
        episodes = settings.limit or _DEFAULT_EPISODES
        if settings.items != "none":  # a limit that suits APTBench would play thousands
            episodes = min(episodes, _DEFAULT_EPISODES)
        self._rows = [self._plan(tier, row) for tier in TIERS for row in range(episodes)]
        needs = {t: max(row.tokens for row in self._rows if row.tier == t) for t in TIERS}
        if min(needs.values()) > window:
            raise UsageError(
                f"ladder: with this tokenizer the shortest tier needs {min(needs.values()):,} "
                f"tokens and the longest {max(needs.values()):,}, but the window is {window:,}. "
                "Raise max_context if the model was trained that long."
            )
        # Whole tiers, since the episodes of a tier that fit would be its easy ones.
        self._skipped = {
            tier: f"needs {tokens:,} tokens, and the window is {window:,}"
            for tier, tokens in needs.items()
            if tokens > window
        }
        self._fitting = [row for row in self._rows if row.tier not in self._skipped]
        self.warnings = warnings = [
            f"Ladder tier {t} is skipped: it {why}." for t, why in self._skipped.items()
        ]
        warnings += self._counter.warnings(LADDER)
        if self._plays and episodes < FEWEST_EPISODES:
            warnings.append(
                f"{RELIABLE_TIER} is left out: it takes a limit of {FEWEST_EPISODES} or more."
            )

    def summary(self) -> str:
        how = "played (at more tokens for each step)" if self._plays else "scored for bits per byte"
        return f"{len(self._fitting):,} of {len(self._rows):,} ladder episodes are {how}"

    def identity(self) -> Iterator[bytes]:
        yield f"{LADDER} {self._plays} {len(self._rows)}".encode()
        for row in self._fitting:
            yield f"{row.prompt_hash} {row.line_tokens} {row.tokens}".encode()
            yield row.golds[-1].prompt.tobytes()
            if row.lost_bytes:
                yield f"lost {row.lost_bytes}".encode()

    def requests(self) -> list[Request]:
        return [request for row in self._fitting for request in row.golds]

    def run(self, ask: Ask) -> list[ItemRecord]:
        responses = iter(ask(self.requests()))
        records = {row.problem.name: self._record(row) for row in self._rows}
        for row in self._fitting:
            own = list(islice(responses, len(row.golds)))
            records[row.problem.name].metrics |= self._likelihood(row, own)
        for episode in self._play(ask) if self._plays else []:
            record = records[episode.problem.name]
            record.output = as_text(episode.problem, episode.turns)
            record.prediction, record.failure = _actions(episode.turns), episode.failure
            record.metrics["correct"] = float(episode.failure is None)
        return list(records.values())

    def scores(self, records: Sequence[ItemRecord]) -> dict[str, Score]:
        return score_ladder(records)

    def _play(self, ask: Ask) -> list[Episode]:
        games = [(row, Episode(row.problem)) for row in self._fitting]
        while live := [(row, episode) for row, episode in games if not episode.ended]:
            prompts = self._transcript.prompts([(e.problem, e.turns) for _, e in live])
            asked = {}
            for (row, episode), prompt in zip(live, prompts, strict=True):
                if len(prompt) + row.line_tokens > row.tokens:
                    episode.end(Failure.OUT_OF_STEPS)
                else:
                    asked[episode] = Request(prompt, (), row.line_tokens, self._transcript.stop)
            responses = ask(list(asked.values())) if asked else []
            for episode, response in zip(asked, responses, strict=True):
                episode.step(self._codec.decode(response.generated))
        return [episode for _, episode in games]

    def _plan(self, tier: int, number: int) -> _Row:
        problem = problem_at(tier, number)
        solution, goal = problem.solution, problem.goal
        prompts = self._transcript.prompts([(problem, solution[:n]) for n in range(len(solution))])
        replies = [self._transcript.reply(turn.action) for turn in solution]
        actions = list(map(self._spell, replies))
        line = max(map(len, actions)) + _SPARE_TOKENS_A_LINE
        turn = max((len(after) - len(before) for before, after in pairwise(prompts)), default=0)
        about = (
            _RULES_VERSION,
            self._chat,
            ladder_preamble(),
            as_text(problem, solution),
            problem.budget,
        )
        checked = (problem.world, goal.answer, goal.changes, goal.messages)
        return _Row(
            tier=tier,
            number=number,
            problem=problem,
            prompt_hash=short_hash(ascii((*about, *checked))),
            golds=[Request(p, (action,)) for p, action in zip(prompts, actions, strict=True)],
            lost_bytes=sum(map(self._counter.lost, replies, actions)),
            line_tokens=line,
            tokens=len(prompts[-1]) + line + (SPARE_STEPS * (turn + line) if turn else 0),
        )

    def _spell(self, text: str) -> tuple[int, ...]:
        if tokens := self._codec.continuation(text):
            return tokens
        raise UsageError(f"ladder: the tokenizer cannot spell {text!r}.")

    def _likelihood(self, row: _Row, responses: Sequence[Response]) -> dict[str, float]:
        replies = [self._transcript.reply(turn.action) for turn in row.problem.solution]
        return {
            "gold_bits": math.fsum(bits(response.logprobs[0]) for response in responses),
            "gold_bytes": len("".join(replies).encode()) - row.lost_bytes,
        }

    def _record(self, row: _Row) -> ItemRecord:
        skips = {} if self._plays else {"accuracy": "likelihood_only is set"}
        if reason := self._skipped.get(row.tier):
            skips = dict.fromkeys(("accuracy", "bpb"), reason)
        return ItemRecord(
            suite=LADDER,
            task=tier_key(row.tier),
            row=row.number,
            cluster=row.problem.name,
            prompt_hash=row.prompt_hash,
            gold=_actions(row.problem.solution),
            skips=skips,
        )


def _actions(turns: Sequence[Turn]) -> str:
    return "\n".join(turn.action for turn in turns)
