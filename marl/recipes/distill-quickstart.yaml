# On-policy distillation on a laptop: in both MARS roles, the 135M model learns from the 360M model, without a reward.
base: quickstart
credit: {method: distill}
distill: {teacher: HuggingFaceTB/SmolLM2-360M-Instruct}
data: {eval_limit: 64}
# No baseline needs a group, so every episode has its own question.
train: {steps: 10, questions: 12, episodes: 1, max_staleness: 0}
# The KL divergence to the teacher is estimated on samples, so evaluation must not be greedy.
eval: {temperature: 0.7}
