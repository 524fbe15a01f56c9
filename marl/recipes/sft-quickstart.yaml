# A supervised warm start on a laptop: `marl data refine`, then `marl sft`, then `marl train`. See docs/sft.md.
base: quickstart
data: {eval_limit: 64}
roles:
  system1: {pool: team}
  # max_context must fit the prompts of the refinement operator, which uses this role's model.
  system2: {pool: team, max_context: 1024}
refine: {rounds: 1, hints: [], steps: 2, max_tokens: 32, evidence_tokens: 64}
train: {steps: 6}
