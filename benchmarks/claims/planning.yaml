# The planning task. `python -m benchmarks.claims` adds the model and the questions.
workflow: graph
reward: em
options:
  graph: {planner: [], solver: [planner]}
  prefill: {planner: "Plan:", solver: "Answer:"}
  stop: ["\n"]
roles:
  planner: {system: Plan., max_tokens: 3, max_context: 40}
  solver: {system: Solve., max_tokens: 3, max_context: 40}
policies:
  planner: {lora: 8}
  solver: {lora: 8}
train: {steps: 30, questions: 16, episodes: 4, lr: 1.0e-3, max_staleness: 0}
eval: {temperature: 1, samples: 2, every: 1000}
dtype: float32
cluster: {gpus: 0, threads: 1}
