# Data-mix ablations with small English-only models: the short English tasks that have
# bits per byte, which is the curve to read at that scale.
tasks:
  - env_setup/*
  - issue_fix/fix_patch
  - issue_fix/test_patch
  - deepresearch/plan_en
  - deepresearch/summ_ans_en
  - deepresearch/openend_plan_en
limit: 256
