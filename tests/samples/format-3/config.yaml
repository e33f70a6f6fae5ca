format: 1
items: items
exclude: exclude.json
tasks: [agent/next_action, agent/next_step]
trajectories: [agent-runs]
outcomes: [resolved.txt]
control: {notes: notes.txt}
every_steps: 2
sidecar:
  restarts: 1
