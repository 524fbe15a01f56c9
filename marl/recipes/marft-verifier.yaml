# marft-maths with a third role, which checks the solution and gives the final answer. This recipe has not been run.
base: marft-maths
options:
  graph: {verifier: [planner, solver]}
roles:
  verifier:
    system: Check each step of the solution, and mend any mistake. End with the right result in \boxed{}.
    max_tokens: 1024
    max_context: 6144
policies:
  verifier: {lora: 16}
