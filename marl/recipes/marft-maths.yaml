# MARFT on one 80 GB GPU: a planner and a solver, each with a LoRA adapter. This recipe has not been run.
# Add your problems: data.train=problems.jsonl
model: Qwen/Qwen3-1.7B
workflow: graph
options:
  graph: {planner: [], solver: [planner]}
  horizon: 2
reward: math
chat:
  options: {enable_thinking: false}
roles:
  planner:
    system: You plan for a solver. List the steps that solve the problem, briefly, and do not carry them out.
    max_tokens: 256
  solver:
    system: Solve the problem, following the plan where it is sound. End with the result in \boxed{}.
    max_tokens: 1024
policies:
  planner: {lora: 16}
  solver: {lora: 16}
credit: {method: marft}
critic: {lora: 16, warmup: 5}
data: {eval_limit: 500}
train: {steps: 300, questions: 128, episodes: 1, minibatches: 4, lr: 5.0e-6, kl_gate: 0.02}
