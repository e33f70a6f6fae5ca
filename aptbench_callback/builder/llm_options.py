"""Wrong options from an LLM: one request writes each, and a second one judges it."""

import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from random import Random

from aptbench_callback.builder import templates
from aptbench_callback.builder.decisions import STEP_WIDTH
from aptbench_callback.builder.llm_client import Endpoint, RequestFailed
from aptbench_callback.builder.options import Error, Option, grow
from aptbench_callback.builder.paths import same_file
from aptbench_callback.builder.questions import Question
from aptbench_callback.trajectories.text import estimate_tokens, one_line
from aptbench_callback.trajectories.trajectory import Trajectory

_IN_STEP: dict[Error, str] = {
    "wrong_argument": "Change one of its arguments to a plausible but wrong one.",
    "repeated": "Replace it with a step that does again what was already done.",
    "irrelevant": "Replace it with a plausible step that does nothing for the task.",
}
_IN_PLAN: dict[Error, str] = {
    "wrong_argument": "Change one argument of one step to a plausible but wrong one.",
    "dropped": "Remove one step that the task needs.",
    "reordered": "Swap two steps whose order matters.",
    "repeated": "Repeat one step where that does harm or nothing.",
    "irrelevant": "Add one plausible step that does nothing for the task.",
}
_IN_FILE: dict[Error, str] = {
    "wrong_argument": "Replace it with the path of a related file that needs no change.",
}
# Earlier turns that show the form of a reply. Without them, a small model writes an essay.
_FORM_ONLY = "Make it wrong. Reply with the new one alone."
_EXAMPLES = {
    "next step": [("cat setup.cfg", "cat Makefile"), ("git add app.py", "git rm app.py")],
    "plan": [("1. make\n2. make test\n3. git push", "1. make test\n2. make\n3. git push")],
    "file to change": [("src/parser.py", "src/lexer.py")],
}
_JUDGED = (
    *("Yes or no: to list every file, is `ls -a .` worse than `ls -a`?", "No"),
    *("Yes or no: to read a.txt, is `rm a.txt` worse than `cat a.txt`?", "Yes"),
)
_SECOND_TRY = 4  # times the tokens of a first one that was cut off
_REASONING = re.compile(r"<think>.*?(?:</think>|\Z)", re.DOTALL)
_FENCED = re.compile(r"```[^\n]*\n(.*?)```", re.DOTALL)
_VERDICT = re.compile(r"\W*(?:answer\W+)?(yes|no)\b", re.IGNORECASE)


class LlmGenerator:
    is_costly = True

    def __init__(self, endpoint: Endpoint, seed: int, concurrency: int) -> None:
        self.name = f"llm:{endpoint.model}"
        self._endpoint, self._seed, self._concurrency = endpoint, seed, concurrency

    def propose(
        self, questions: Sequence[Question], others: Sequence[Trajectory]
    ) -> list[list[list[Option]] | str]:
        with ThreadPoolExecutor(self._concurrency) as pool:
            try:
                return list(pool.map(self._options, questions))
            except BaseException:
                self._endpoint.stop()  # requests under way finish, and are kept
                raise

    def _options(self, question: Question) -> list[list[Option]] | str:
        rng = Random(f"{self._seed}:{question.decision.key}")
        try:
            wrong = grow(question.gold, lambda parent: self._degrade(question, parent, rng), rng, 1)
            return [[option for option in wrong if self._is_worse(question, option, rng)]]
        except RequestFailed:
            return "a request to the LLM failed"

    def _degrade(self, question: Question, parent: Option, rng: Random) -> Option | None:
        noun, changes = _subject(question)
        # Half of a step's errors are in an argument, so that each step has a twin as often.
        weights = [3 if changes is _IN_STEP and e == "wrong_argument" else 1 for e in changes]
        [kind], seed = rng.choices(list(changes), weights), rng.getrandbits(31)
        asks = f"{changes[kind]} Reply with the new {noun} alone, in the same style and length."
        turns = [
            *(
                turn
                for shown, changed in _EXAMPLES[noun]
                for turn in (f"Here is a {noun}:\n{shown}\n\n{_FORM_ONLY}", changed)
            ),
            f"{_context(question)}Here is a {noun}:\n{parent.text}\n\n{asks}",
        ]
        tokens = estimate_tokens(parent.text) * 3 // 2 + 24
        for attempt, budget in enumerate((tokens, _SECOND_TRY * tokens)):
            reply = self._endpoint.ask(turns, budget, seed + attempt)
            if not reply.cut_off and (steps := _steps(reply.text, several=changes is _IN_PLAN)):
                # A replaced step keeps nothing of its parent's errors.
                kept = parent.errors if changes is _IN_PLAN or kind == "wrong_argument" else ()
                return Option(steps, tuple(dict.fromkeys((*kept, kind))))
        return None

    def _is_worse(self, question: Question, option: Option, rng: Random) -> bool:
        """An option with no clear verdict is dropped too."""
        (noun, changes), seed = _subject(question), rng.getrandbits(31)
        changed = question.decision.run.changed_files
        if changes is _IN_FILE and any(same_file(option.text, file) for file in changed):
            return False
        prompt = (
            f"{_context(question)}The right {noun}:\n{question.gold.text}\n\n"
            f"Another {noun}:\n{option.text}\n\n"
            f"Yes or no: is the other {noun} worse than the right one? Say no if it is as good."
        )
        for attempt, budget in enumerate((8, 8 * _SECOND_TRY)):
            said = self._endpoint.ask([*_JUDGED, prompt], budget, seed + attempt).text
            if verdict := _VERDICT.match(_REASONING.sub("", said)):
                return verdict[1].lower() == "yes"
        return False


def _subject(question: Question) -> tuple[str, dict[Error, str]]:
    subjects = {
        templates.PLAN: ("plan", _IN_PLAN),
        templates.FILE_TO_CHANGE: ("file to change", _IN_FILE),
    }
    return subjects.get(question.decision.template, ("next step", _IN_STEP))


def _context(question: Question) -> str:
    task, steps = question.fields["query"], question.fields["steps"]
    return f"An agent is at work.\n<task>\n{task}\n</task>\n<steps>\n{steps}\n</steps>\n\n"


def _steps(said: str, *, several: bool) -> tuple[str, ...]:
    """The reply in the gold's form, or nothing if it has another."""
    said = _REASONING.sub("", said)
    said = fenced[1] if (fenced := _FENCED.search(said)) else said
    lines = [line.strip() for line in said.split("\n") if line.strip()]
    if several:
        lines = [found[1] for line in lines if (found := re.match(r"\d+[.)] +(.+)", line))]
    elif len(lines) > 1 and lines[0].endswith(":"):
        del lines[0]  # "Here is the new step:"
    steps = tuple(one_line(re.sub(r"^`([^`]+)`$", r"\1", line), STEP_WIDTH) for line in lines)
    return steps if (len(steps) > 1) == several else ()
