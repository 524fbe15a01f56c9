# MARS on questions that need two searches: one for a town's twin, and one for a fact about that twin.
# The few-shot examples search twice, but only the first search is prefilled. After each note, System 2 chooses whether
# to search or to answer.
base: quickstart
reward: f1
data: {train: twins, holdout: 0.1, eval_limit: 150}
search: {corpus: twins, top_k: 1}
options:
  prefill: ["Search:"]
  max_turns: 3
roles:
  system2:
    system: |-
      Question: What is the main export of the twin of Dunmere?
      Search: twin of Dunmere
      Purpose: Which town is the twin of Dunmere?
      Note: The twin of Dunmere is Ashwick.
      Search: main export of Ashwick
      Purpose: What is the main export of Ashwick?
      Note: The main export of Ashwick is coal.
      Answer: coal

      Question: In what year was the twin of Brindale founded?
      Search: twin of Brindale
      Purpose: Which town is the twin of Brindale?
      Note: The twin of Ockham is Brindale.
      Search: Ockham founded
      Purpose: In what year was Ockham founded?
      Note: Ockham was founded in 1023.
      Answer: 1023

      Question: Who is the mayor of the twin of Thorby?
      Search: twin of Thorby
      Purpose: Which town is the twin of Thorby?
      Note: The twin of Thorby is Heddleton.
      Search: mayor of Heddleton
      Purpose: Who is the mayor of Heddleton?
      Note: The mayor of Heddleton is Anna Reed.
      Answer: Anna Reed
    max_tokens: 32
    max_context: 640
  system1:
    system: |-
      Documents:
      The twin of Dunmere is Ashwick.
      Purpose: Which town is the twin of Dunmere?
      Note: The twin of Dunmere is Ashwick.

      Documents:
      Ockham was founded in 1023.
      Purpose: In what year was Ockham founded?
      Note: Ockham was founded in 1023.
    max_tokens: 20
    max_context: 192
train: {steps: 30, questions: 8, episodes: 8, max_staleness: 0}
