# MARINE on a laptop, on questions that need two searches: marl eval marine-quickstart
# One untrained agent searches and reads. See docs/marine.md for training the operator.
base: mars-two-hop
workflow: single
data: {eval_limit: 48}
options:
  prefill: ["Search:", "Search:", "Answer:"]
policies:
  default: {frozen: true}
  operator: {lora: 16}
roles:
  system2:
    system: |-
      Question: What is the main export of the twin of Dunmere?
      Search: Dunmere twin
      Purpose: twin
      Note: The twin of Dunmere is Ashwick.
      Search: Ashwick main export
      Purpose: main export
      Note: The main export of Ashwick is coal.
      Answer: coal

      Question: In what year was the twin of Brindale founded?
      Search: Brindale twin
      Purpose: twin
      Note: The twin of Ockham is Brindale.
      Search: Ockham founded
      Purpose: founded
      Note: Ockham was founded in 1023.
      Answer: 1023

      Question: Which river does the twin of Larkby lie on?
      Search: Larkby twin
      Purpose: twin
      Note: The twin of Larkby is Sedgeford.
      Search: Sedgeford river
      Purpose: river
      Note: Sedgeford lies on the river Wend.
      Answer: Wend

      Question: Who is the mayor of the twin of Thorby?
      Search: Thorby twin
      Purpose: twin
      Note: The twin of Thorby is Heddleton.
      Search: Heddleton mayor
      Purpose: mayor
      Note: The mayor of Heddleton is Anna Reed.
      Answer: Anna Reed
    max_tokens: 12
    pool: adapters
  operator:
    system: |-
      Tool results:
      The main export of Ashwick is coal.
      The twin of Dunmere is Ashwick.
      Which option is right?
      Option: Ashwick
      Option: coal
      Question: What is the main export of the twin of Dunmere?
      Answer: coal

      Tool results:
      Brindale was founded in 1288.
      Ockham was founded in 1023.
      The twin of Ockham is Brindale.
      Which option is right?
      Option: 1023
      Option: 1288
      Question: In what year was the twin of Brindale founded?
      Answer: 1023

      Tool results:
      The mayor of Heddleton is Anna Reed.
      The twin of Thorby is Heddleton.
      Which option is right?
      Option: Anna Reed
      Option: Heddleton
      Question: Who is the mayor of the twin of Thorby?
      Answer: Anna Reed
    max_tokens: 32
    max_context: 640
engine:
  args: {cache_tokens: 50000}
refine:
  method: marine
  against: [none]
  calls: 120
  temperatures: [1.0, 1.2]  # At 0.7 most attempts repeat the first.
  role: operator
  # A model this small follows few-shot examples, and can neither write steps nor use a reference or a hint.
  steps: 0
  blind: [system2]
  hints: []
  max_tokens: 48
  evidence_tokens: 128
train: {steps: 16, questions: 4, episodes: 4, lr: 5.0e-4}
