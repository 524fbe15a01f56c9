# MARS as the paper (arXiv 2510.04935) trains it, on eight 80 GB GPUs. This recipe has not been run.
# Set SERPER_API_KEY, and add your questions: data.train=curated.jsonl (see `marl data curate`).
# The paper's hyperparameters are taken from summaries of it. The judge model, the number of steps and the evaluation
# settings are not from the paper.
# Four GPUs train while four sample, which hides the tools' latency. With cluster.time_sharing=true, all eight do each.
model: Qwen/Qwen3-8B
workflow: mars
options: {max_turns: 10}
tools: {web: web, scholar: scholar, python: python}
roles:
  system2: {max_tokens: 28672, max_context: 31744}  # Leaves 3,072 tokens for the prompt.
  system1: {max_tokens: 8192, max_context: 31744}  # Leaves 23,552 tokens for the prompt.
  judge: {policy: judge, max_tokens: 512, max_context: 32768}
reward: judge
judge: {role: judge}
policies:
  judge: {model: Qwen/Qwen2.5-7B-Instruct, frozen: true}
credit: {balance: uniform}
train: {steps: 200, questions: 32, episodes: 16, lr: 1.0e-6, kl: 0}
data: {eval_limit: 500}
eval: {temperature: 0.6}  # Greedy decoding tends to make reasoning repeat itself.
rollout: {workers: 4, tool_workers: 4}
cluster: {gpus: 8}
