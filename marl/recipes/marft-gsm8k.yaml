# marft-maths, scaled down to run on two CPU cores. Add the problems: data.train=gsm8k.jsonl
base: marft-maths
model: HuggingFaceTB/SmolLM2-360M-Instruct
chat: {plain: true}
options:
  horizon: 1
  prefill: {planner: "Plan:", solver: "Solution:"}
  stop: ["\n"]
roles:
  planner:
    system: |-
      Question: A tray holds 6 buns. Mo bakes 4 trays and sells 9 buns. How many buns are left?
      Plan: Multiply 4 trays by 6 buns, then subtract the 9 sold.

      Question: Pia earns $15 an hour. She works 2 hours on Monday and twice as long on Friday. How much does she earn?
      Plan: Double 2 hours for Friday, add both days, then multiply by $15.
    max_tokens: 40
    max_context: 640
    temperature: 0.6
  solver:
    system: |-
      Question: A tray holds 6 buns. Mo bakes 4 trays and sells 9 buns. How many buns are left?
      Plan: Multiply 4 trays by 6 buns, then subtract the 9 sold.
      Solution: He bakes 4 * 6 = 24 buns. 24 - 9 = 15 are left. The answer is 15.

      Question: Pia earns $15 an hour. She works 2 hours on Monday and twice as long on Friday. How much does she earn?
      Plan: Double 2 hours for Friday, add both days, then multiply by $15.
      Solution: On Friday she works 2 * 2 = 4 hours. That is 2 + 4 = 6 hours. She earns 6 * 15 = 90. The answer is 90.
    max_tokens: 96
    max_context: 768
    temperature: 0.6
critic: {lora: null, warmup: 0, lr: 1.0e-3}
data: {eval_limit: null}
train: {steps: 12, questions: 8, episodes: 4, minibatches: 1, lr: 3.0e-4, kl_gate: null, max_staleness: 0}
