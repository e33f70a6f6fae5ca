"""The ladder as a suite: episodes advance together, one batch of requests a step."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, islice, pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

from aptbench_callback.backends.base import Request
from aptbench_callback.base.errors import UsageError
from aptbench_callback.config.settings import Settings
from aptbench_callback.items.probes import Part, Text
from aptbench_callback.items.tasks import short_hash
from aptbench_callback.store.results import ItemRecord, Score
from aptbench_callback.suites.base import BPB, Ask, Suite, SuiteTable, bits
from aptbench_callback.suites.codec import ByteCounter, Codec
from aptbench_callback.suites.ladder import transcript
from aptbench_callback.suites.ladder.problems import SPARE_STEPS, Episode, Failure, Problem, Turn
from aptbench_callback.suites.ladder.tiers import TIERS, problem_at
from aptbench_callback.suites.scoring import Key, score_keys, score_means

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

LADDER = "ladder"
RELIABLE_TIER = "ladder_tier"
_FAILED = "ladder/failed:"  # and the reason

# Failing one family of five gets 80, and never taking one side of one family's branch gets 90.
_RELIABLE_ABOVE = 90
# With fewer, one slip would fail a tier.
_FEWEST_EPISODES = 20
# Raise this whenever the tools, a rule or the checker would judge the same actions otherwise.
_RULES_VERSION = 1
_DEFAULT_EPISODES = 50
_SPARE_TOKENS_A_LINE = 16


def tier_key(tier: int) -> str:
    return f"{LADDER}/tier{tier}"


_SUCCESS = [Key.accuracy(tier_key(tier), tier_key(tier)) for tier in TIERS]
_BITS = [Key.bits_per_byte(tier_key(tier) + BPB, tier_key(tier)) for tier in TIERS]
_PROMINENT: dict[str, Any] = {"headline": True, "featured": True}
KEYS = [
    Key.accuracy(LADDER, **_PROMINENT),
    Key.bits_per_byte(LADDER + BPB, **_PROMINENT),
    Key(RELIABLE_TIER, bounds=(0, len(TIERS)), digits=0, stoppable=False, **_PROMINENT),
    *_SUCCESS,
    *_BITS,
    *(
        Key.accuracy(_FAILED + why, lower_is_better=True, diagnostic=True, stoppable=False)
        for why in Failure
    ),
]


class _Row(NamedTuple):
    tier: int
    problem: Problem
    record: ItemRecord  # before any score
    golds: list[Request]  # each of the solver's actions, after the solver's earlier turns
    gold_bytes: int  # of those actions, as far as their tokens spell them
    lost_bytes: int
    line_tokens: int
    tokens: int  # the most that the episode may take. It is the same at any context length.


class LadderSuite(Suite):
    name = LADDER
    order = 10
    keys = KEYS
    primary_keys = (LADDER + BPB,)
    note = "The ladder's tasks and scores are neither APTBench's nor AgentFloor's."

    @classmethod
    def enabled(cls, settings: Settings) -> bool:
        return settings.ladder

    @classmethod
    def expected_keys(cls, settings: Settings) -> list[str]:
        return [key.name for key in KEYS if key.name.endswith(BPB) or not settings.likelihood_only]

    @classmethod
    def table(cls, scores: Mapping[str, Score]) -> SuiteTable:
        def cells(name: str, like: Key) -> list[str]:
            if (score := scores.get(name)) is None:
                return ["", ""]
            bounds = [like.format(end) for end in (score.low, score.high) if end is not None]
            return [like.format(score.value), " to ".join(bounds)]

        names = {tier_key(tier): f"{tier}: {TIERS[tier].asks}" for tier in TIERS}
        fitting = sum(key + BPB in scores for key in names)
        rows = []
        for key, name in (names | {LADDER: f"mean of {fitting} tiers"}).items():
            episodes = f"{scores[key + BPB].scored:,}" if key + BPB in scores else "none fit"
            rows.append([name, *cells(key, _SUCCESS[0]), *cells(key + BPB, _BITS[0]), episodes])
        remarks = []
        if LADDER in scores:
            reliable = scores.get(RELIABLE_TIER)
            highest = (int(reliable.value) or "none") if reliable else "too few were played to tell"
            remarks.append(f"Highest tier reliably passed: {highest}.")
        failures = [
            f"{score.value:.1f}% {key.removeprefix(_FAILED).replace('_', ' ')}"
            for key, score in sorted(scores.items(), key=lambda entry: -entry[1].value)
            if key.startswith(_FAILED) and score.value
        ]
        if failures:
            remarks.append(f"Failures, as shares of all episodes: {', '.join(failures)}.")
        headings = [LADDER, "success", "95% interval", "bpb", "95% interval", "episodes"]
        return SuiteTable(headings, rows, remarks)

    @classmethod
    def detail(cls, name: str, scores: Mapping[str, Score]) -> str:
        tiers = [f"{t}: {scores[tier_key(t)].value:.0f}" for t in TIERS if tier_key(t) in scores]
        return f"tier {', '.join(tiers)}" if name == LADDER else ""

    def __init__(
        self, tokenizer: "PreTrainedTokenizerBase", settings: Settings, context_length: int
    ):
        self._codec = codec = Codec(tokenizer)
        self._counter = ByteCounter(codec)
        self._chat, self._plays = settings.chat, not settings.likelihood_only
        self._form = transcript.Chat(codec, tokenizer) if self._chat else transcript.Plain(codec)
        episodes = settings.limit or _DEFAULT_EPISODES
        if settings.items != "none":  # a limit that suits APTBench would play thousands
            episodes = min(episodes, _DEFAULT_EPISODES)
        self._rows = [self._plan(tier, row) for tier in TIERS for row in range(episodes)]
        needs = {t: max(row.tokens for row in self._rows if row.tier == t) for t in TIERS}
        if min(needs.values()) > context_length:
            raise UsageError(
                f"ladder: with this tokenizer the shortest tier needs {min(needs.values()):,} "
                f"tokens and the longest {max(needs.values()):,}, but the window is "
                f"{context_length:,}. Raise max_context if the model was trained that long."
            )
        # Whole tiers, since the episodes of a tier that fit would be its easy ones.
        skipped = {
            tier: f"needs {tokens:,} tokens, and the window is {context_length:,}"
            for tier, tokens in needs.items()
            if tokens > context_length
        }
        self._fitting = [row for row in self._rows if row.tier not in skipped]
        for row in (row for row in self._rows if row.tier in skipped):
            row.record.skips = dict.fromkeys(("accuracy", "bpb"), skipped[row.tier])
        warnings = [f"Ladder tier {tier} is skipped: it {why}." for tier, why in skipped.items()]
        self.warnings = warnings = warnings + self._counter.warnings(LADDER)
        if self._plays and episodes < _FEWEST_EPISODES:
            warnings.append(
                f"{RELIABLE_TIER} is left out: it takes a limit of {_FEWEST_EPISODES} or more."
            )

    def summary(self) -> str:
        how = "played (at more tokens for each step)" if self._plays else "scored for bits per byte"
        return f"{len(self._fitting):,} of {len(self._rows):,} ladder episodes are {how}"

    def texts(self) -> Iterator[Text]:
        for row in self._fitting:
            solved = Part([transcript.as_text(row.problem, row.problem.solution)], least=2)
            yield Text(tier_key(row.tier), row.record.row, row.problem.name, [solved])

    def identity(self) -> Iterator[bytes]:
        yield f"{LADDER} {self._plays} {len(self._rows)}".encode()
        for row in self._fitting:
            yield f"{row.record.prompt_hash} {row.line_tokens} {row.tokens}".encode()
            yield row.golds[-1].prompt.tobytes()
            if row.lost_bytes:
                yield f"lost {row.lost_bytes}".encode()

    def requests(self) -> list[Request]:
        return [request for row in self._fitting for request in row.golds]

    def run(self, ask: Ask) -> list[ItemRecord]:
        responses = iter(ask(self.requests()))
        records = {row.problem.name: row.record.model_copy(deep=True) for row in self._rows}
        for row in self._fitting:
            total = math.fsum(bits(own.logprobs[0]) for own in islice(responses, len(row.golds)))
            records[row.problem.name].metrics |= {"gold_bits": total, "gold_bytes": row.gold_bytes}
        for episode in self._play(ask) if self._plays else []:
            record = records[episode.problem.name]
            record.output = transcript.as_text(episode.problem, episode.turns)
            record.prediction, record.failure = _actions(episode.turns), episode.failure
            record.metrics["correct"] = float(episode.failure is None)
        return list(records.values())

    def scores(self, records: Sequence[ItemRecord]) -> dict[str, Score]:
        scores = score_means({LADDER: _SUCCESS, LADDER + BPB: _BITS}, records)
        tiers = score_keys(chain(*zip(_SUCCESS, _BITS, strict=True)), records)
        played = [record for record in records if "correct" in record.metrics]

        def tally(value: float) -> Score:
            scored, total = len(played), len(records)
            return Score(value, None, None, scored, total, row_share=scored / total)

        if (tier := _reliable_tier(tiers)) is not None:
            scores[RELIABLE_TIER] = tally(float(tier))
        failures = Counter(record.failure for record in played)
        scores |= tiers
        if played:
            scores |= {_FAILED + why: tally(100 * failures[why] / len(played)) for why in Failure}
        return scores

    def _play(self, ask: Ask) -> list[Episode]:
        games = [(row, Episode(row.problem)) for row in self._fitting]
        while live := [(row, episode) for row, episode in games if not episode.ended]:
            prompts = self._form.prompts([(e.problem, e.turns) for _, e in live])
            asked = {}
            for (row, episode), prompt in zip(live, prompts, strict=True):
                if len(prompt) + row.line_tokens > row.tokens:
                    episode.end(Failure.OUT_OF_STEPS)
                else:
                    asked[episode] = Request(prompt, (), row.line_tokens, self._form.stop)
            responses = ask(list(asked.values())) if asked else []
            for episode, response in zip(asked, responses, strict=True):
                episode.step(self._codec.decode(response.generated))
        return [episode for _, episode in games]

    def _plan(self, tier: int, number: int) -> _Row:
        problem = problem_at(tier, number)
        solution, goal = problem.solution, problem.goal
        prompts = self._form.prompts([(problem, solution[:n]) for n in range(len(solution))])
        replies = [self._form.reply.format(turn.action) for turn in solution]
        actions = [self._codec.continuation(reply) or () for reply in replies]
        if not all(actions):
            raise UsageError(f"ladder: the tokenizer cannot spell {replies[actions.index(())]!r}.")
        lost = sum(map(self._counter.lost, replies, actions))
        line = max(map(len, actions)) + _SPARE_TOKENS_A_LINE
        turn = max((len(after) - len(before) for before, after in pairwise(prompts)), default=0)
        shown = (transcript.ladder_preamble(), transcript.as_text(problem, solution))
        about = (_RULES_VERSION, self._chat, *shown, problem.budget)
        checked = (problem.world, goal.answer, goal.changes, goal.messages)
        record = ItemRecord(
            suite=LADDER,
            task=tier_key(tier),
            row=number,
            cluster=problem.name,
            prompt_hash=short_hash(ascii((*about, *checked))),
            gold=_actions(solution),
            skips={} if self._plays else {"accuracy": "likelihood_only is set"},
        )
        golds = [Request(p, (action,)) for p, action in zip(prompts, actions, strict=True)]
        spelled = len("".join(replies).encode()) - lost
        tokens = len(prompts[-1]) + line + (SPARE_STEPS * (turn + line) if turn else 0)
        return _Row(tier, problem, record, golds, spelled, lost, line, tokens)


def tier_lines(scores: Mapping[str, Score], records: list[ItemRecord]) -> Iterator[dict[str, Any]]:
    """The lines of `aptbench ladder --json`."""
    reliable = scores.get(RELIABLE_TIER)
    for tier in TIERS:
        key = tier_key(tier)
        success, bpb = scores.get(key), scores.get(key + BPB)
        own = [record for record in records if record.task == key]
        yield {
            "tier": tier,
            "episodes": success.scored if success else 0,
            "success": success and success.value,
            "low": success and success.low,
            "high": success and success.high,
            "bpb": bpb and bpb.value,
            "failures": {why.value: sum(r.failure == why for r in own) for why in Failure},
            "skipped": own[0].skips.get("accuracy"),
            "reliable_tier": reliable and int(reliable.value),
        }


def _actions(turns: Sequence[Turn]) -> str:
    return "\n".join(turn.action for turn in turns)


def _reliable_tier(scores: Mapping[str, Score]) -> int | None:
    """The last of an unbroken run of passed tiers. None if it ends for want of episodes."""
    for tier in TIERS:
        score = scores.get(tier_key(tier))
        if score is None or score.scored < _FEWEST_EPISODES:
            return None
        if round(score.value, 6) <= _RELIABLE_ABOVE:
            return tier - 1
    return len(TIERS)
