# APTBench (arXiv:2510.24397), released by its authors under Apache-2.0.
format: 1
name: official
repository: TencentYoutuResearch/APTBench
commit: f944ac1ff6b81e659e1c314c3b1cf6433b560b7a
rouge_tokenizer: assets/llama3_tokenizer/tokenizer.json
# Where later commits keep a file.
renamed:
  data/issue_fix/tool_call/input_data.jsonl: data/issue_fix/action/input_data.jsonl
# The percentage of questions that the automated audit of Yu et al. (arXiv:2610.10478) calls invalid.
invalid_percent:
  env_setup/error: 90.5
  issue_fix/test_patch: 42.5
  issue_fix/plan: 33.3
  issue_fix/fix_patch: 27.2
tasks:
  - name: env_setup/plan
    ability: planning
    domain: swe
    answer: letter
    template: code/prompts/env_setup_plan_3shot.txt
    rows: data/env_setup/plan/input_data.jsonl
    fields: {REPO_INFO: repo_info, CHOICES: choices}
  - name: env_setup/action
    ability: action
    domain: swe
    answer: command
    template: code/prompts/env_setup_action_3shot.txt
    rows: data/env_setup/action/input_data.jsonl
    fields: {EXE_PLAN: execution_plan, EXE_CMDS: executed_cmds}
    gold: target_cmd
  - name: env_setup/error
    ability: atomic
    domain: swe
    answer: letter
    template: code/prompts/env_setup_error_3shot.txt
    rows: data/env_setup/error/input_data.jsonl
    fields: {SETUP: setup_instruct, ISSUE_TITLE: issue_title, ISSUE_BODY: issue_body, CHOICES: choices}
  - name: issue_fix/locate
    ability: atomic
    domain: swe
    answer: letter
    template: code/prompts/issue_fix_locate_3shot.txt
    rows: data/issue_fix/locate/input_data.jsonl
    fields: {ISSUE: issue_statement, CHOICES: choices}
    option_text: false
  - name: issue_fix/fix_patch
    ability: atomic
    domain: swe
    answer: letter
    template: code/prompts/issue_fix_fix_patch_3shot.txt
    rows: data/issue_fix/fix_patch/input_data.jsonl
    fields: {ISSUE: issue_statement, CHOICES: choices}
  - name: issue_fix/plan
    ability: planning
    domain: swe
    answer: letter
    template: code/prompts/issue_fix_plan_3shot.txt
    rows: data/issue_fix/plan/input_data.jsonl
    fields: {TRAJ: trajs, CHOICES: choices}
    long: true
  - name: issue_fix/action
    ability: action
    domain: swe
    answer: command
    template: code/prompts/issue_fix_action_3shot.txt
    rows: data/issue_fix/tool_call/input_data.jsonl
    fields: {TRAJ: trajs}
    new_tokens: 10
    long: true
  - name: issue_fix/test_patch
    ability: atomic
    domain: swe
    answer: letter
    template: code/prompts/issue_fix_test_patch_3shot.txt
    rows: data/issue_fix/test_patch/input_data.jsonl
    fields: {PROBLEM: problem_statement, CHOICES: choices}
  - name: deepresearch/plan_en
    ability: planning
    domain: dr
    answer: letter
    template: code/prompts/deepresearch_plan_en_3shot.txt
    rows: data/deepresearch/plan_en/input_data.jsonl
    fields: {QUERY: query, TRAJ: trajectory, CHOICES: choices}
  - name: deepresearch/plan_zh
    ability: planning
    domain: dr
    answer: letter
    template: code/prompts/deepresearch_plan_zh_3shot.txt
    rows: data/deepresearch/plan_zh/input_data.jsonl
    fields: {QUERY: query, TRAJ: trajectory, CHOICES: choices}
  - name: deepresearch/summ_ans_en
    ability: action
    domain: dr
    answer: phrase
    template: code/prompts/deepresearch_summ_ans_en_3shot.txt
    rows: data/deepresearch/summ_ans_en/input_data.jsonl
    fields: {QUERY: query, TRAJ: trajectory}
  - name: deepresearch/summ_ans_zh
    ability: action
    domain: dr
    answer: phrase
    template: code/prompts/deepresearch_summ_ans_zh_3shot.txt
    rows: data/deepresearch/summ_ans_zh/input_data.jsonl
    fields: {QUERY: query, TRAJ: trajectory}
  - name: deepresearch/openend_plan_en
    ability: planning
    domain: dr
    answer: letter
    template: code/prompts/deepresearch_openend_plan_en_3shot.txt
    rows: data/deepresearch/openend_plan_en/input_data.jsonl
    fields: {QUERY: question, CHOICES: choices}
  - name: deepresearch/openend_citation_en
    ability: atomic
    domain: dr
    answer: letter set
    template: code/prompts/deepresearch_openend_citation_en_3shot.txt
    rows: data/deepresearch/openend_citation_en/input_data.jsonl
    fields: {ARTICLE: article, WEB_PAGE: url_content, CHOICES: choices}
    long: true
  - name: deepresearch/openend_citation_zh
    ability: atomic
    domain: dr
    answer: letter set
    template: code/prompts/deepresearch_openend_citation_zh_3shot.txt
    rows: data/deepresearch/openend_citation_zh/input_data.jsonl
    fields: {ARTICLE: article, WEB_PAGE: url_content, CHOICES: choices}
    long: true
  - name: deepresearch/openend_quality_en
    ability: action
    domain: dr
    answer: letter
    template: code/prompts/deepresearch_openend_quality_en_2shot.txt
    rows: data/deepresearch/openend_quality_en/input_data.jsonl
    fields: {QUERY: query, CHOICES: choices}
    long: true
    option_text: false
  - name: deepresearch/openend_quality_zh
    ability: action
    domain: dr
    answer: letter
    template: code/prompts/deepresearch_openend_quality_zh_2shot.txt
    rows: data/deepresearch/openend_quality_zh/input_data.jsonl
    fields: {QUERY: query, CHOICES: choices}
    long: true
    option_text: false
# Git blob ids at that commit.
blob_ids:
  assets/llama3_tokenizer/tokenizer.json: "5cc5f00a5b203e90a27a3bd60d1ec393b07971e8"
  code/prompts/deepresearch_openend_citation_en_3shot.txt: "9ffb0d865c643fc350f82f40a2fc533b6d0282b1"
  code/prompts/deepresearch_openend_citation_zh_3shot.txt: "604d8d2b6cfc4496bfd913953d80a20c4e10f3fa"
  code/prompts/deepresearch_openend_plan_en_3shot.txt: "ede7e7a103c7ce71e195c9526ba468bafe179bea"
  code/prompts/deepresearch_openend_quality_en_2shot.txt: "67f76fc339a3b4ebbac3507402178179c2cda0cc"
  code/prompts/deepresearch_openend_quality_zh_2shot.txt: "9ec349c76345f0551229ac4650798682085a5c0f"
  code/prompts/deepresearch_plan_en_3shot.txt: "e78b7bb58b15d645b23b4c4b96c496e21e2bafde"
  code/prompts/deepresearch_plan_zh_3shot.txt: "05841ec6355d0eaa045eee297da46526d9d78ab1"
  code/prompts/deepresearch_summ_ans_en_3shot.txt: "18f325b66b7b666d3ea6483f31bb4b431d95a282"
  code/prompts/deepresearch_summ_ans_zh_3shot.txt: "d49933af9c3caa91005b8ee54dd80958e730ea1f"
  code/prompts/env_setup_action_3shot.txt: "5a31881c361f957f85eefb5f703f3f7798af3104"
  code/prompts/env_setup_error_3shot.txt: "3e5dea2409669343a670fe3eebdc5677404b6a7c"
  code/prompts/env_setup_plan_3shot.txt: "1154a6dfadc6b0783186a70af11cfc8bd20cea94"
  code/prompts/issue_fix_action_3shot.txt: "689cf93122e66e5f2ca50f51e068d852d36137c6"
  code/prompts/issue_fix_fix_patch_3shot.txt: "05ef44da068759fe7f6a1a17f933a37f043bd252"
  code/prompts/issue_fix_locate_3shot.txt: "95f0970c79bd5110b079e329f18fe08b7eba51e9"
  code/prompts/issue_fix_plan_3shot.txt: "51eeb65f682fd2caa00ba72489adb2eec55256b2"
  code/prompts/issue_fix_test_patch_3shot.txt: "699fd56e2d78d5c73a2c73ba567582b8353d155f"
  data/deepresearch/openend_citation_en/input_data.jsonl: "b1f1345074f0d74bd01b232a8a52be5489245784"
  data/deepresearch/openend_citation_zh/input_data.jsonl: "d1bde9bccb9209458849c0c59ba7e1ad93a79028"
  data/deepresearch/openend_plan_en/input_data.jsonl: "a3db40d59c209802bb6a342c5cb9476352d642ff"
  data/deepresearch/openend_quality_en/input_data.jsonl: "5fbce742350194156d9c4e86d8d19b87ba16f3e6"
  data/deepresearch/openend_quality_zh/input_data.jsonl: "5dd5ea46f29a3449f7b05d7e57ea2370710e8a20"
  data/deepresearch/plan_en/input_data.jsonl: "2df5e95f8fa6386766a99ab935fa9514c159f654"
  data/deepresearch/plan_zh/input_data.jsonl: "eb07fbdd5ecf46f3429ded61843088df7a4cbb94"
  data/deepresearch/summ_ans_en/input_data.jsonl: "878e558c9498a1effe62a52d86a826f1022d1753"
  data/deepresearch/summ_ans_zh/input_data.jsonl: "fa46c80c51d3a3ce042338516bf76aec86a1b45e"
  data/env_setup/action/input_data.jsonl: "20bb5c960b3728fe4a5b76449867e65e2551f1c9"
  data/env_setup/error/input_data.jsonl: "5c76ee127e067a6d0a874bf75028276c979b24fe"
  data/env_setup/plan/input_data.jsonl: "42feb1278f3581413e466be2e74dd422e0bee2ef"
  data/issue_fix/fix_patch/input_data.jsonl: "b4dfb2350b52ec042337a08fe309dc20297f7e5a"
  data/issue_fix/locate/input_data.jsonl: "8e5c12ef062722f555f80877c303d5313c946bc6"
  data/issue_fix/plan/input_data.jsonl: "5d17f097f5c3120fa7236c79bffef332c38aca1a"
  data/issue_fix/test_patch/input_data.jsonl: "3505a8937d4e42224ffbc9c92bfe5cbf5ee19c04"
  data/issue_fix/tool_call/input_data.jsonl: "d37f1d33ce744f56604dae42d948601d1f521310"
