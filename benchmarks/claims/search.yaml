# The search task. `python -m benchmarks.claims` adds the model and the questions.
workflow: mars
tools: {search: "benchmarks.claims.tasks:search"}
reward: em
options:
  prefill: ["Search:", "Answer:"]
  max_bins: 12
roles:
  # A bin holds one page, and a note three of its nine facts. One pool saves an engine's start-up.
  system1: {system: Summarize., max_tokens: 7, max_context: 44, pool: team}
  system2: {system: Research., max_tokens: 4, max_context: 320, pool: team}  # The single agent can read all pages.
train: {steps: 30, questions: 8, episodes: 8, lr: 3.0e-4, max_staleness: 0}
# Greedy decoding would hide the random decisions of the demonstrations, and leave nothing to learn.
eval: {temperature: 1, samples: 2, every: 1000}
dtype: float32
cluster: {gpus: 0, threads: 1}
