# Humanity's Last Exam, from your own copy, since it is gated: marl eval mars-hle model=my-model data.eval=FILE
# Questions that include an image are skipped when the file is loaded.
base: mars-qwen3-8b
data: {eval_limit: null}
cluster: {gpus: null}
