# The seven tasks that APTBench's authors added after their paper. They have no ability.
# The commit is theirs, and was read in this fork.
format: 1
repository: endymecy/APTBench
commit: 08bf5473b70392f58b6fb11d5054e32280a54479
tasks:
  - name: agentic_math/planning_single
    ability: null
    domain: math
    answer: letter
    letters: ABCDE
    block_start: For the following
    template: code/prompts/math_planning_single_3shot.txt
    rows: data/agentic_math/planning_single/input_data.jsonl
    fields: {REPO_INFO: repo_info, CHOICES: choices}
    question: repo_info
  - name: agentic_math/action_cal
    ability: null
    domain: math
    answer: letter
    letters: ABCD
    template: code/prompts/math_action_calculation.txt
    rows: data/agentic_math/action_cal/input_data.jsonl
    fields: {REPO_INFO: repo_info, CHOICES: choices}
    question: repo_info
  - name: agentic_math/feedback_tf
    ability: null
    domain: math
    answer: verdict
    template: code/prompts/math_feedback_tf.txt
    rows: data/agentic_math/feedback_tf/input_data.jsonl
    fields: {REPO_INFO: repo_info}
    question: repo_info
  - name: tool/acebench_api_select
    ability: null
    domain: tool
    answer: command
    template: code/prompts/tool_acebench_api_select_3shot.txt
    rows: data/tool/acebench_api_select/input_data.jsonl
    fields: {USER_PROMPT: user_prompt, FUNCS: function}
    gold: answer4select
    question: user_prompt
  - name: tool/acebench_api_param
    ability: null
    domain: tool
    answer: command
    template: code/prompts/tool_acebench_api_param_3shot.txt
    rows: data/tool/acebench_api_param/input_data.jsonl
    fields: {USER_PROMPT: user_prompt, FUNCS: function, ANSWER_SELECT: answer4select, PARA_NAME: param_name}
    gold: answer4param
    question: user_prompt
    rouge: true
  - name: tool/bfcl_v4_api_select
    ability: null
    domain: tool
    answer: command
    template: code/prompts/tool_bfcl_v4_api_select_3shot.txt
    rows: data/tool/bfcl_v4_api_select/input_data.jsonl
    fields: {USER_PROMPT: user_prompt, FUNCS: function}
    gold: answer4select
    question: user_prompt
  - name: tool/bfcl_v4_api_param
    ability: null
    domain: tool
    answer: command
    template: code/prompts/tool_bfcl_v4_api_param_3shot.txt
    rows: data/tool/bfcl_v4_api_param/input_data.jsonl
    fields: {USER_PROMPT: user_prompt, FUNCS: function, ANSWER_SELECT: answer4select, PARA_NAME: param_name}
    gold: answer4param
    question: user_prompt
    rouge: true
# Git blob ids at that commit.
blob_ids:
  code/prompts/math_action_calculation.txt: "9c722d5222271f7102ba3c0c59531cc74f465c26"
  code/prompts/math_feedback_tf.txt: "b7728a86db5b3d964beeb6e5c3b784c1a63649a8"
  code/prompts/math_planning_single_3shot.txt: "6aa46092a2d4608c7fc933133df24180c7be8081"
  code/prompts/tool_acebench_api_param_3shot.txt: "e27cee69fc44e36c91d995954464ed36390f7ff6"
  code/prompts/tool_acebench_api_select_3shot.txt: "497a04c8950b0bc96742e119997a6419f053a4ea"
  code/prompts/tool_bfcl_v4_api_param_3shot.txt: "8cf3726787ab6eb48291c7cfcac8a4baf0d6abc5"
  code/prompts/tool_bfcl_v4_api_select_3shot.txt: "338db2263e12712a3b9deebcab7e19eda444cfa8"
  data/agentic_math/action_cal/input_data.jsonl: "5c12b41eef654ff4a61cd51e194bfcb3a9aa63e2"
  data/agentic_math/feedback_tf/input_data.jsonl: "a45e3adbf4ac822f084e102afa19d20df69951df"
  data/agentic_math/planning_single/input_data.jsonl: "5bace54db05f20340d987a264dc90371d8c13d2d"
  data/tool/acebench_api_param/input_data.jsonl: "5e4ba27e0ef9d4121def06e67a51c82121ea2b23"
  data/tool/acebench_api_select/input_data.jsonl: "3241981dbdf32d9bda70b111f89557b064054dfc"
  data/tool/bfcl_v4_api_param/input_data.jsonl: "e3d7816f57828ee59a1c5e91d4209005494c45ff"
  data/tool/bfcl_v4_api_select/input_data.jsonl: "9cc67ac07bdfbfc9563630a990639428c28080b8"
