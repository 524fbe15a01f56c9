# MARS on one 80 GB GPU. Add your data: data.train=questions.jsonl search.corpus=passages.jsonl
# The learner and the two engine pools time-share the GPU. roles.system1.pool=system2 merges the pools, which leaves
# more memory for the KV cache.
model: Qwen/Qwen3-1.7B
workflow: mars
options: {max_turns: 4, max_bins: 4}
chat:
  options: {enable_thinking: false}
roles:
  system2: {max_tokens: 512, max_context: 6144}
  system1: {max_tokens: 256, max_context: 2048}
search: {top_k: 20}
data: {eval_limit: 500}
train: {steps: 200, questions: 32, episodes: 8, lr: 1.0e-6, warmup: 5, max_replacements: 16}
