# marft-maths for programming tasks. The reward is the fraction of unit tests that pass. This recipe has not been run.
# Add your tasks, in the format of MBPP or HumanEval: data.train=tasks.jsonl
base: marft-maths
reward: tests
roles:
  planner:
    system: You plan for a programmer. Give the approach and its edge cases, briefly, and write no code.
  solver:
    system: Write the Python code, following the plan where it is sound. Reply with one fenced block.
rollout: {tool_workers: 2}
