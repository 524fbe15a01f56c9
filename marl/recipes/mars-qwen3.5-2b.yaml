# MARS on one 80 GB GPU with Qwen3.5-2B. Add your data: data.train=questions.jsonl search.corpus=passages.jsonl
# Both roles share one engine, because only a quarter of this model's layers need a KV cache.
base: mars-qwen3-1.7b
model: Qwen/Qwen3.5-2B
roles:
  system1: {pool: system2}
