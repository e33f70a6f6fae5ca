# Small pre-training runs: bits per byte only, as accuracy is at chance there. It scores successful
# agent runs, and the short English tasks that an outside audit did not fault. See docs/evidence.md.
trajectories: [swe-verified]
tasks:
  - env_setup/plan
  - env_setup/action
  - deepresearch/plan_en
  - deepresearch/summ_ans_en
  - deepresearch/openend_plan_en
likelihood_only: true
limit: 128
