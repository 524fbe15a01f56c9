# MARS on one 24 GiB GPU, without adapters. Add your data: data.train=questions.jsonl search.corpus=passages.jsonl
base: mars-qwen3-1.7b
model: Qwen/Qwen3-0.6B
