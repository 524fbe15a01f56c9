# MARFT on a laptop: two LoRA adapters on a 135M model learn to plan and to solve word problems.
model: HuggingFaceTB/SmolLM2-135M-Instruct
workflow: graph
data: {train: stories, eval_limit: 200}
reward: em

# A model this small cannot follow instructions. It follows plain-text few-shot examples if each reply is prefilled.
chat: {plain: true}
options:
  graph: {planner: [], solver: [planner]}
  prefill: {planner: "Plan:", solver: "Answer:"}
  stop: ["\n"]
roles:
  planner:
    system: |-
      Question: Tom has 2 bags and 6 nuts, then eats 1 nut. How many nuts now?
      Plan: 6 - 1

      Question: Sue has 3 dolls and 8 rings, then makes 2 more dolls. How many dolls now?
      Plan: 3 + 2
    max_tokens: 8
    max_context: 256
    temperature: 0.7
  solver:
    system: |-
      Question: Tom has 2 bags and 6 nuts, then eats 1 nut. How many nuts now?
      Plan: 6 - 1
      Answer: 5

      Question: Sue has 3 dolls and 8 rings, then makes 4 more dolls. How many dolls now?
      Plan: 3 + 4
      Answer: 7
    max_tokens: 4
    max_context: 256
    temperature: 0.7
policies:
  planner: {lora: 8}
  solver: {lora: 8}

credit: {method: marft}
critic: {lr: 1.0e-3}
train: {steps: 20, questions: 16, episodes: 4, lr: 1.0e-3, schedule: linear, max_staleness: 0}
eval: {every: 100}
checkpoint: {keep: 1}
