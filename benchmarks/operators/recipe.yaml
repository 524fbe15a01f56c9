# The quickstart's untrained MARS team, whose attempts write their own queries, and a LoRA adapter for the operator.
base: quickstart
reward: f1
data: {eval_limit: 250}
policies:
  default: {frozen: true}
  operator: {lora: 16}
roles:
  system1: {pool: adapters}
  system2: {pool: adapters}
  operator:
    system: |-
      Tool results:
      Winter Garden: Winter Garden is set in Leeds. It was written by Anna Reed, a teacher.
      Which option is right?
      Option: Leeds
      Option: Anna Reed
      Question: who wrote the novel winter garden
      Answer: Anna Reed

      Tool results:
      Panda: The panda lives in China, and feeds mostly on bamboo.
      Which option is right?
      Option: bamboo
      Option: China
      Question: what is the main food of the panda
      Answer: bamboo
    max_tokens: 48
    max_context: 1024
engine:
  args: {cache_tokens: 60000}
refine:
  method: marine
  calls: 40
  role: operator
  # A model this small follows few-shot examples, and can neither write steps nor use a reference or a hint.
  steps: 0
  blind: [system1, system2]
  hints: []
  max_tokens: 48
  evidence_tokens: 320
train: {questions: 4, episodes: 16, lr: 5.0e-4}
