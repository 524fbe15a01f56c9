# Train an agent on the `openai` client to look up facts about synthetic towns: marl train examples/openai_agent.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
workflow: openai_agent.py:workflow
data: {train: encyclopedia, holdout: 0.2, eval_limit: 60}
search: {corpus: encyclopedia, top_k: 1}
# The untrained model answers in whole sentences, which the default reward scores as 0.
reward: f1
roles:
  agent: {max_tokens: 32, max_context: 512, temperature: 0.7}
train: {steps: 8, questions: 4, episodes: 6, lr: 5.0e-5, schedule: linear}
checkpoint: {keep: 1}
