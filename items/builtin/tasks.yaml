format: 1
name: builtin
note: Built-in, model-labelled smoke-test items. These are not APTBench scores.
tasks:
  - name: terminal/plan
    ability: planning
    domain: swe
    answer: letter
    template: terminal/plan.txt
    rows: terminal/plan.jsonl
    fields: {GOAL: goal, DONE: done, CHOICES: choices}
  - name: terminal/command
    ability: action
    domain: swe
    answer: command
    template: terminal/command.txt
    rows: terminal/command.jsonl
    fields: {PLAN: execution_plan, DONE: done}
  - name: terminal/error
    ability: atomic
    domain: swe
    answer: letter
    template: terminal/error.txt
    rows: terminal/error.jsonl
    fields: {COMMAND: command, ERROR: error, CHOICES: choices}
  - name: research/plan
    ability: planning
    domain: dr
    answer: letter
    template: research/plan.txt
    rows: research/plan.jsonl
    fields: {QUERY: query, NOTES: notes, CHOICES: choices}
  - name: research/answer
    ability: action
    domain: dr
    answer: phrase
    template: research/answer.txt
    rows: research/answer.jsonl
    fields: {QUERY: query, NOTES: notes}
  - name: research/support
    ability: atomic
    domain: dr
    answer: letter
    template: research/support.txt
    rows: research/support.jsonl
    fields: {SOURCE: source, CHOICES: choices}
