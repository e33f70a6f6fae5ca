# Written by `aptbench build`. The next build into this folder replaces it.
format: 1
name: built
note: 'These are not APTBench scores: the items were built from other trajectories.'
tasks:
- name: agent/next_step
  ability: planning
  domain: agent
  answer: letter
  template: next_step.txt
  rows: next_step.jsonl
  fields:
    TASK: query
    STEPS: steps
    CHOICES: choices
  new_tokens: 10
- name: agent/plan
  ability: planning
  domain: agent
  answer: letter
  template: plan.txt
  rows: plan.jsonl
  fields:
    TASK: query
    STEPS: steps
    CHOICES: choices
  new_tokens: 10
- name: agent/next_action
  ability: action
  domain: agent
  answer: command
  template: next_action.txt
  rows: next_action.jsonl
  fields:
    TASK: query
    STEPS: steps
    TOOLS: tools
    INTENT: intent
  new_tokens: 80
- name: agent/recovery
  ability: atomic
  domain: agent
  answer: letter
  template: recovery.txt
  rows: recovery.jsonl
  fields:
    TASK: query
    STEPS: steps
    CHOICES: choices
  new_tokens: 10
- name: agent/final_answer
  ability: atomic
  domain: agent
  answer: phrase
  template: final_answer.txt
  rows: final_answer.jsonl
  fields:
    TASK: query
    STEPS: steps
  new_tokens: 48
