model: HuggingFaceTB/SmolLM2-135M-Instruct
workflow: debate.py:debate
roles:
  solver: {max_tokens: 24}
  judge: {max_tokens: 16}
data: {train: encyclopedia, eval_limit: 50}
search: {corpus: encyclopedia, top_k: 3}
train: {steps: 10, questions: 4, episodes: 8, lr: 5.0e-5}
