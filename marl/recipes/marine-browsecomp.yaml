# MARINE around MARS on the web, for your own copy of BrowseComp or BrowseComp-ZH. This recipe has not been run.
# Set SERPER_API_KEY, then: marl eval marine-browsecomp model=my-model data.eval=FILE
# The budget, the judge and the operator's prompts differ from the paper's (arXiv 2512.07898), so its scores are
# not comparable.
base: mars-qwen3-8b
data: {eval_limit: null}
cluster: {gpus: null}
refine:
  method: marine
  calls: 512  # An attempt makes one model call per System 2 turn and one per System 1 bin.
  role: system2
  steps: 8
  max_tokens: 4096
  evidence_tokens: 8192
