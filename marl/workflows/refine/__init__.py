"""Test-time refinement: MARINE (arXiv 2512.07898) and its baselines, each of which wraps another workflow.

The methods add the following kinds of notes to the episode. A step is `{id, claim, evidence, needs, confidence}`, where
`needs` lists the ids of the steps that it depends on. A graph is a list of steps. Its last step, id 0, is the answer.

`attempt`, for each run of the wrapped workflow that returned an answer:
    number      The attempt's index, from 0.
    turns       The indices of its turns.
    answer      The answer that it returned.

`round`, for each round of MARINE:
    number      The round's number, from 1. Round 1 is exploration.
    turns       The indices of its turns, including the refinement operator's.
    attempts    The indices of its attempts.
    conflicts   `{step, kind, reference, candidate, attempt}`: the id of the reference's step, `factual` or `logical`,
                the two claims, and the attempt that made the candidate claim, or null if the operator wrote it.
    verdicts    `{step, verdict, attempt, reason}`. The verdict is `replace` (with that attempt's claim), `keep`, `tie`,
                or `unsettled` if the operator's reply could not be parsed or exceeded the budget. The reason
                gives each challenger's votes and log-odds.
    changes     `{step, before, after, attempt}`: the old and new claim of each changed step. `before` is null for a
                new step. `attempt` is null for a step that was rewritten because one of its dependencies changed.
    reference   The reference graph after the round.
    answer      The reference's answer after the round.

`refined`, once at the end:
    method      The value of `refine.method`.
    stopped     The stop reason: `settled` (converged), `rounds`, `budget` or `seconds`.
    answer      The final answer.
    reference   MARINE's final reference graph, or null.
    rivals      One attempt's graph for each distinct answer other than the final answer.

`operator_choice`, for each choice between two answers that a trainable operator sampled:
    turn        The index of its turn.
    answers     The two answers, in the prompt's order.
    selected    The index of the selected answer, or null if the reply repeats neither.

With oracle scoring, a `rewards` note is added after the episode has ended. Its `attempts` are (answer, reward) pairs.
Under `marl data refine`, its `conversations` and `verdicts` are rows for `marl sft`: the best attempts', and the
operator's, which are built from the prompts in an `operator_comparisons` note.
"""
