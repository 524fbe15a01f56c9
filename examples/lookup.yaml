# Compare MARINE with its baselines: marl eval examples/lookup.yaml data.eval=QUESTIONS search.corpus=PASSAGES
model: HuggingFaceTB/SmolLM2-360M-Instruct
workflow: lookup.py:lookup
roles:
  reader: {max_tokens: 16, max_context: 2048}
search: {top_k: 1}
engine:
  args: {cache_tokens: 100000, max_batch: 64}
refine:
  method: marine
  against: [none, self-consistency, best-of-n, self-refine]
  calls: 20
  steps: 1
  max_tokens: 96
  evidence_tokens: 160
