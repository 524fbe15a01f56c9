# MARS on a laptop: a 135M model learns to look up facts about synthetic towns.
model: HuggingFaceTB/SmolLM2-135M-Instruct
workflow: mars
# 240 held-out questions give a paired 95% confidence interval of about +/-0.06 F1.
data: {train: encyclopedia, holdout: 0.2, eval_limit: 240}
search: {corpus: encyclopedia, top_k: 1}

# A model this small cannot follow instructions or choose when to search. It follows plain-text few-shot examples
# if each reply is prefilled.
chat: {plain: true}
options:
  prefill: ["Search:", "Answer:"]
  max_bins: 3
roles:
  system2:
    system: |-
      Question: Who wrote the novel Winter Garden?
      Search: Winter Garden novel wrote
      Purpose: Who wrote the novel Winter Garden?
      Note: Winter Garden was written by Anna Reed.
      Answer: Anna Reed

      Question: What is the main food of the panda?
      Search: panda main food
      Purpose: What is the main food of the panda?
      Note: The main food of the panda is bamboo.
      The panda lives in China.
      Answer: bamboo
    max_tokens: 24
    max_context: 512
    temperature: 0.7
  system1:
    system: |-
      Documents:
      Winter Garden is set in a small town by a lake.
      Winter Garden was written by Anna Reed, a teacher from Leeds.
      Purpose: Who wrote the novel Winter Garden?
      Note: Winter Garden was written by Anna Reed.
    # max_tokens fits a one-sentence note on real text, and max_context fits a bin of one paragraph.
    max_tokens: 48
    max_context: 384
    temperature: 0.7

train: {steps: 24, questions: 8, episodes: 6, lr: 5.0e-5, schedule: linear, max_staleness: 1}
# Prompts are short, so small packs repeat few tokens, and they halve the memory of the activations.
learner: {pack_tokens: 1024}
eval: {every: 100}
checkpoint: {keep: 1}
