# MARS on one 24 GiB GPU, with a LoRA adapter. Add your data: data.train=questions.jsonl search.corpus=passages.jsonl
# Both roles share the adapter, and one engine.
base: mars-qwen3-1.7b
model: Qwen/Qwen3-4B
policies:
  default: {lora: 32}
train: {lr: 1.0e-5}
