"""The tasks that a build makes, and the template of each."""

from dataclasses import dataclass

from aptbench_callback.items.tasks import PLACEHOLDER, Ability, AnswerKind, Task
from aptbench_callback.suites.aptbench.answers import TERMINATORS

_FIELDS = {"TASK": "query"} | {n.upper(): n for n in ("steps", "tools", "intent", "choices")}
_CONTEXT = "Task: $TASK$\nSteps so far:\n$STEPS$"
_NEW_TOKENS = {"letter": 10, "command": 80, "phrase": 48}


@dataclass(frozen=True)
class TaskTemplate:
    name: str
    ability: Ability
    answer: AnswerKind
    request: str  # the first line of each shot, and of the query
    ending: str

    @property
    def query(self) -> str:
        return f"{self.request}\n{_CONTEXT}\n{self.ending}"

    @property
    def task(self) -> Task:
        return Task(
            name=f"agent/{self.name}",
            ability=self.ability,
            domain="agent",
            answer=self.answer,
            template=f"{self.name}.txt",
            rows=f"{self.name}.jsonl",
            fields={name: _FIELDS[name] for name in PLACEHOLDER.findall(self.query)},
            new_tokens=self.new_tokens,
        )

    @property
    def new_tokens(self) -> int:
        return _NEW_TOKENS[self.answer]

    def prompt(self, fields: dict[str, str]) -> str:
        return PLACEHOLDER.sub(lambda found: fields.get(_FIELDS[found[1]], ""), self.query)

    def shot(self, fields: dict[str, str]) -> str:
        answered = self.prompt(fields) + fields["answer"] + TERMINATORS[self.answer]
        # A line that starts as the first one does would be read as the start of another shot.
        return answered.replace(f"\n{self.request}", f"\n {self.request}").rstrip("\n") + "\n\n"


NEXT_ACTION = TaskTemplate(
    "next_action",
    "action",
    "command",
    "Write the agent's next command or call, in one of the forms that are listed.",
    "Forms:\n$TOOLS$\nIntent: $INTENT$\nNext action:\n",
)
NEXT_STEP = TaskTemplate(
    "next_step",
    "planning",
    "letter",
    "Choose the agent's best next step.",
    "Options: $CHOICES$\nThe best next step is (",
)
PLAN = TaskTemplate(
    "plan",
    "planning",
    "letter",
    "Choose the plan that takes the agent to the end of its task.",
    "Options: $CHOICES$\nThe best plan is (",
)
FILE_TO_CHANGE = TaskTemplate(
    "file_to_change",
    "atomic",
    "letter",
    "Choose the file that the agent must change.",
    "Options: $CHOICES$\nThe file to change is (",
)
RECOVERY = TaskTemplate(
    "recovery",
    "atomic",
    "letter",
    "The agent's last step failed. Choose its best next step.",
    "Options: $CHOICES$\nThe best next step is (",
)
FINAL_ANSWER = TaskTemplate(
    "final_answer",
    "atomic",
    "phrase",
    "Give the agent's final answer, briefly.",
    "The answer is [",
)
TEMPLATES = (NEXT_STEP, PLAN, NEXT_ACTION, FILE_TO_CHANGE, RECOVERY, FINAL_ANSWER)
