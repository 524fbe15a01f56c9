"""MARINE and its baselines, mostly on simulated agents."""

import asyncio
import itertools
import json
import random
from collections import Counter

import numpy as np
import pytest

from actors.engines.hf.engine import TransformersEngine
from benchmarks.judges import SimulatedJudge, compare_judges
from benchmarks.scripted_judge import parse_options
from marl.algorithms.grpo import assign_credit
from marl.algorithms.ppo import sort_turns_topologically
from marl.config.refine import RefineConfig
from marl.config.training import CreditConfig
from marl.engine import EngineSpec
from marl.errors import Outage, UserError
from marl.records import Group, Passage, Task
from marl.rollout.runner import RolloutRequest
from marl.runs.episode_store import read_groups, write_episodes
from marl.workflows.mars import mars
from marl.workflows.refine.reasoning_graph import (
    ANSWER_STEP_ID,
    AlignedCandidate,
    Step,
    build_graph,
    find_stale_steps,
    merge_graphs,
    normalize_answer,
)
from marl.workflows.refine.runner import RefinementWrapper
from marl.workflows.refine.schedules import compute_logarithmic_batch_size
from marl.workflows.refine.structured_output import (
    make_array_schema,
    make_enum_schema,
    make_object_schema,
    parse_json_reply,
)
from tests import tiny
from tests.marl.workflows.simulated_agents import (
    TASK,
    SimulatedEngine,
    count_good_parts,
    get_notes,
    make_random_solver,
    make_scripted_solver,
    prefer_better_option,
    run_refined_episode,
    run_refined_episodes,
)
from tests.mock_endpoint import MockChatEndpoint
from tests.scripted import END, ScriptedEngine, run_configured_workflow, run_workflow

METHODS = ["marine", "self-consistency", "best-of-n", "self-refine"]


def get_final_states(episode):
    """Return the state of each part in the final reference graph, such as "good bad"."""
    reference = get_notes(episode, "refined")[0]["reference"]
    return " ".join(step["claim"].split()[-1] for step in reference[:-1])


def get_stop_reason(episode):
    return get_notes(episode, "refined")[0]["stopped"]


def test_gain_per_candidate_falls_with_batch_size_as_documented():
    # (1 - (1 - p)^M) / M for a batch of M candidates that each improve the reference with probability p = 0.2.
    gains = [(1 - (1 - 0.2) ** batch_size) / batch_size for batch_size in (1, 2, 3, 4, 8)]
    assert gains == pytest.approx([0.2, 0.18, 0.1627, 0.1476, 0.1040], abs=5e-5)


def test_logarithmic_schedule_matches_precomputed_values():
    batch_sizes = [compute_logarithmic_batch_size(round_number, 0.3, 0.1) for round_number in range(1, 9)]
    assert batch_sizes == [8, 12, 15, 16, 17, 18, 19, 20]
    assert compute_logarithmic_batch_size(1, 0.99, 0.5) == 2


def test_smaller_batches_score_higher_at_an_equal_budget():
    def compute_mean_score(batch_size):
        engine = SimulatedEngine(make_random_solver(0.3, 8))
        episodes = run_refined_episodes(engine, 40, batch=batch_size, calls=64, rounds=64, patience=100)
        assert max(len(episode.turns) for episode in episodes) <= 64
        return np.mean([int(episode.answer) for episode in episodes])

    assert compute_mean_score(2) > compute_mean_score(4) > compute_mean_score(8) > 1


def test_logarithmic_schedule_improves_in_every_round_with_the_predicted_probability():
    batch_sizes = [compute_logarithmic_batch_size(round_number, 0.3, 0.1) for round_number in range(1, 1001)]
    assert np.prod(1 - 0.7 ** np.array(batch_sizes)) >= 0.9
    engine = SimulatedEngine(make_random_solver(0.3, 4))
    episodes = run_refined_episodes(engine, 60, calls=None, rounds=4, patience=4, schedule="logarithmic")
    for episode in episodes:  # The bound assumes that the operator accepts every improvement.
        answers = {note["number"]: note["answer"] for note in get_notes(episode, "attempt")}
        rounds = get_notes(episode, "round")
        assert [len(note["attempts"]) for note in rounds] == batch_sizes[:4]
        assert all(note["answer"] == max(map(answers.get, note["attempts"])) for note in rounds)
    expected_rate = np.prod(1 - 0.7 ** np.array(batch_sizes[:4]))
    standard_error = (expected_rate * (1 - expected_rate) / len(episodes)) ** 0.5
    success_rate = np.mean([episode.answer == "4" for episode in episodes])
    assert success_rate == pytest.approx(expected_rate, abs=3 * standard_error)


def get_verdicts(round_note):
    return [(verdict["step"], verdict["verdict"]) for verdict in round_note["verdicts"]]


def test_partly_correct_candidates_merge_into_a_correct_reference():
    solver = make_scripted_solver("bad bad bad", "bad bad bad", "good bad bad", "bad good good")
    episode = run_refined_episode(SimulatedEngine(solver), rounds=2)
    assert [note["answer"] for note in get_notes(episode, "attempt")] == ["0", "0", "1", "2"]
    assert (get_final_states(episode), episode.answer) == ("good good good", "3")
    last_round = get_notes(episode, "round")[-1]
    # The best answer wins, then the other candidate's first step, and then the rewritten answer.
    assert get_verdicts(last_round) == [(0, "replace"), (1, "replace"), (2, "keep"), (3, "keep"), (0, "replace")]
    assert last_round["changes"][-3:] == [
        {"step": ANSWER_STEP_ID, "before": "0", "after": "2", "attempt": 3},
        {"step": 1, "before": "part 1 is bad", "after": "part 1 is good", "attempt": 2},
        {"step": ANSWER_STEP_ID, "before": "2", "after": "3", "attempt": None},
    ]


def test_rewritten_answer_that_loses_its_verdict_is_discarded_with_the_merge():
    solver = make_scripted_solver("bad good good", "good bad bad")
    episode = run_refined_episode(SimulatedEngine(solver, claims=lambda *_: {"claims": ["0"]}), rounds=1)
    assert get_verdicts(get_notes(episode, "round")[0])[-1] == (ANSWER_STEP_ID, "keep")
    assert (get_final_states(episode), episode.answer) == ("bad good good", "2")


@pytest.mark.parametrize(("favored_answer", "expected"), [("1", "1"), ("2", "2")])
def test_conclusion_selects_among_existing_answers_and_must_win_a_verdict(favored_answer, expected):
    def prefer_answer_with_merged_grounds(prompt):
        if prompt.count("part 1 is good; part 2 is good; part 3 is good") == 2:
            return 12 if parse_options(prompt)[0] == favored_answer else -12
        return prefer_better_option(prompt)

    engine = SimulatedEngine(
        make_scripted_solver("bad good good", "good bad bad"),
        choice=prefer_answer_with_merged_grounds,
        claims=lambda *_: {"claims": ["2"]},
        answer=lambda *_: {"answer": 1},
    )
    episode = run_refined_episode(engine, rounds=1)
    assert (get_final_states(episode), episode.answer) == ("good good good", expected)


def test_worse_candidates_replace_no_step_and_an_unchanged_reference_stops_refinement():
    engine = SimulatedEngine(make_scripted_solver("good good", "good good", "bad good", "bad bad", "good good"))
    episode = run_refined_episode(engine, rounds=20)
    assert (get_final_states(episode), episode.answer, episode.counts["changes"]) == ("good good", "2", 0)
    assert {verdict for note in get_notes(episode, "round") for _, verdict in get_verdicts(note)} == {"keep"}
    # After three rounds the vote is 4 to 1, which is still close. After four it is 6 to 1, and after five 8 to 1.
    assert (episode.counts["rounds"], get_stop_reason(episode)) == (5, "settled")


def test_agreeing_attempts_cost_no_operator_call_and_exploration_takes_half_of_the_budget():
    episode = run_refined_episode(SimulatedEngine(make_scripted_solver("good bad", "bad good")), calls=40)
    assert [len(note["attempts"]) for note in get_notes(episode, "round")] == [20, 2, 2]
    assert episode.counts["operator_requests"] == 1


def test_initial_reference_is_the_earliest_majority_attempt_whatever_the_confidence():
    def extract_steps(prompt, properties):
        is_second = "part 1 is bad" in prompt
        step = {"claim": "second" if is_second else "other", "evidence": "", "needs": []}
        return {"steps": [step | {"confidence": "low" if is_second else "high"}]}

    solver = make_scripted_solver("good good", "bad good", "good bad")
    episode = run_refined_episode(SimulatedEngine(solver, steps=extract_steps), batch=3, rounds=1, margin=16)
    assert get_final_states(episode) == "second"


@pytest.mark.parametrize(
    ("votes", "log_odds", "expected"),
    [(1, 0.9, "0"), (1, 1.1, "1"), (4, 2.3, "0"), (4, 2.5, "1")],  # The threshold is 1 + ln(votes): 1 or 2.39.
)
def test_judge_overrules_the_votes_only_beyond_the_margin_whatever_its_position_bias(votes, log_odds, expected):
    def prefer_one(prompt):
        return 5 + (log_odds if parse_options(prompt)[0] == "1" else -log_odds)

    engine = SimulatedEngine(make_scripted_solver(*["bad"] * votes, "good"), choice=prefer_one)
    assert run_refined_episode(engine, batch=votes + 1, rounds=1, steps=0).answer == expected


def test_one_dissenting_criterion_leaves_the_majority_in_place():
    def dissent_on_authority(prompt):
        return prefer_better_option(prompt) * (-1 if "authoritative" in prompt else 1)

    engine = SimulatedEngine(make_scripted_solver("bad", "bad", "good"), choice=dissent_on_authority)
    assert run_refined_episode(engine, batch=3, rounds=1, steps=0).answer == "0"


def test_answer_that_overruled_a_majority_is_not_outvoted_by_a_minority():
    solver = make_scripted_solver("bad bad", "bad bad", "bad bad", "good good", "good bad")
    engine = SimulatedEngine(solver, choice=lambda prompt: 0 if "Option: 1" in prompt else prefer_better_option(prompt))
    assert run_refined_episode(engine, batch=2, rounds=3, steps=0).answer == "2"


def test_judge_with_only_a_position_bias_gives_the_majority_answer():
    engine = SimulatedEngine(make_random_solver(0.5, 1), choice=lambda prompt: 9)
    for episode in run_refined_episodes(engine, 20, rounds=4, steps=1, blind=["solver"]):
        votes = Counter(note["answer"] for note in get_notes(episode, "attempt"))
        assert votes[episode.answer] == max(votes.values())


def test_marine_is_not_below_self_consistency_and_gains_with_the_accuracy_of_the_judge():
    judges = [SimulatedJudge("independent", accuracy) for accuracy in (0.5, 0.7, 0.9)]
    _, self_consistency, *rows = compare_judges(judges, question_count=100)
    assert all(row["gain/high"] >= 0 and row["calls"] <= self_consistency["calls"] for row in rows)
    assert rows[0]["gain"] < rows[1]["gain"] < rows[2]["gain"]
    assert rows[2]["gain/low"] > 0


def test_steps_that_depend_on_a_replaced_step_are_rewritten():
    solver = make_scripted_solver("bad good bad good", "good bad bad bad")
    engine = SimulatedEngine(solver, chained=True)
    [round_note] = get_notes(run_refined_episode(engine, rounds=1), "round")
    changes = [(change["step"], change["attempt"]) for change in round_note["changes"]]
    assert changes == [(1, 1), (3, None), (ANSWER_STEP_ID, None)]


def test_merge_inserts_only_the_missing_ancestors_of_a_replacement():
    reference = build_graph([Step(1, "a"), Step(2, "b", needs=(1,)), Step(3, "c")], "x")
    graph = build_graph([Step(1, "new"), Step(2, "unrelated"), Step(3, "a"), Step(4, "B", needs=(1, 3, 4, 9))], "y")
    candidate = AlignedCandidate(7, graph, {ANSWER_STEP_ID: ANSWER_STEP_ID, 3: 1, 4: 2})
    merged, source_attempts = merge_graphs(reference, {2: (candidate, graph[3])})
    assert [(step.id, step.claim, step.needs) for step in merged] == [
        (1, "a", ()),
        (4, "new", ()),
        (2, "B", (4, 1)),
        (3, "c", ()),
        (ANSWER_STEP_ID, "x", (1, 4, 2, 3)),
    ]
    assert source_attempts == {4: 7, 2: 7}
    assert find_stale_steps(merged, source_attempts) == [ANSWER_STEP_ID]


def test_verdict_sees_both_attempts_tool_results_and_the_factual_criterion_calls_a_tool():
    async def search(query: str):
        return [Passage("p", "Register", f"The register has {query}.")]

    async def count_and_search(task, team):
        answer = await count_good_parts(task, team)
        await team.call("search", query=f"source {answer}")
        return answer

    engine = SimulatedEngine(make_scripted_solver("bad", "good"))
    episode = run_refined_episode(engine, count_and_search, tools={"search": search}, rounds=1)
    assert [call.arguments["query"] for call in episode.calls if call.role == "operator"] == ["0", "part 1 is bad"]
    turns = [turn for turn in episode.turns if turn.prefill == "Answer:"][:6]
    assert [parse_options(turn.message) for turn in turns] == [["0", "1"], ["1", "0"]] * 3
    assert all("has source 0." in turn.message and "has source 1." in turn.message for turn in turns)
    assert ["The register has 0." in turn.message for turn in turns[::2]] == [False, True, False]
    assert "conditions" in turns[0].message
    assert "authoritative" in turns[2].message
    assert '"tool"' in episode.turns[turns[2].after[0]].message


@pytest.mark.parametrize("stage", ["steps", "compare", "claims"])
@pytest.mark.parametrize("reply", ["I think so.", '{"steps": [{"claim": 1}], "claims": []}'])
def test_unparsable_reply_keeps_the_reference_and_is_counted(stage, reply):
    engine = SimulatedEngine(make_scripted_solver("bad good good", "good bad bad"), **{stage: lambda *_: reply})
    episode = run_refined_episode(engine, rounds=1)
    assert (episode.answer, episode.counts["changes"]) == ("2", 0)
    assert episode.counts["unreadable"] == sum(turn.text == reply for turn in episode.turns) > 0


def test_unparsable_conclusion_falls_back_to_the_reference_answer():
    engine = SimulatedEngine(make_scripted_solver("bad good good", "good bad bad"), answer=lambda *_: "{")
    episode = run_refined_episode(engine, rounds=1)
    assert (episode.answer, episode.counts["unreadable"]) == ("3", 1)


@pytest.mark.parametrize(("reply", "expected"), [("Answer: Tam.", "Tam"), ("I cannot tell.", "Ros")])
def test_judge_on_an_endpoint_selects_an_option_in_text(reply, expected):
    answers = ["Tam", "Ros", "Ros"]
    with MockChatEndpoint(lambda body: reply if "Option:" in str(body) else answers.pop()) as endpoint:
        refine = {"method": "marine", "rounds": 1, "batch": 3, "steps": 0}
        [episode] = run_configured_workflow({"policies": {"default": endpoint.policy}, "refine": refine}, TASK)
    assert episode.answer == expected
    assert episode.counts["unreadable"] == (0 if expected == "Tam" else 2)


def test_parse_json_reply_returns_a_value_that_matches_the_schema_or_none():
    step_schema = make_object_schema(n=make_enum_schema([1, 2]), text={"type": "string", "maxLength": 1})
    schema = make_object_schema(steps=make_array_schema(step_schema, 1, 1))
    value = {"steps": [{"n": 1, "text": "long </think>"}]}
    text = json.dumps(value)
    assert parse_json_reply(text, schema) == value
    assert parse_json_reply('So:\n```json\n{"steps": [{"n": 2, "text": ""}]}\n```', schema)
    assert parse_json_reply('{"steps": [{"n": true, "text": ""}]}', schema) is None
    assert parse_json_reply('{"a":' * 10**5, schema) is None
    rng = random.Random(0)
    for _ in range(2000):
        index = rng.randrange(len(text))
        mutated = text[:index] + rng.choice(["", *'[]{}",:3', "null"]) + text[index + rng.randrange(4) :]
        result = parse_json_reply(mutated, schema)
        if result is not None:
            assert result["steps"][0]["n"] in (1, 2)
            assert isinstance(result["steps"][0]["text"], str)


def test_normalize_answer_ignores_formatting_but_keeps_signs_and_decimal_points():
    assert normalize_answer("The Beatles.") == normalize_answer(' "beatles"') != normalize_answer("Beatles 2")
    assert normalize_answer("So it is \\boxed{12}") == normalize_answer("3 x 4. Answer: 12") == normalize_answer("12")
    assert len({normalize_answer(answer) for answer in ("-1.5", "1.5", "15", "May 1990", "June 1990")}) == 5


async def count_after_concurrent_calls(task, team):
    await asyncio.gather(*(team.agent("solver").ask(task.question) for _ in range(2)))
    return await count_good_parts(task, team)


@pytest.mark.parametrize("method", METHODS)
def test_call_and_token_budgets_hold_with_concurrent_candidates(chat, method):
    call_budgets = [(calls, None) for calls in (1, 3, 4, 9, 17, 40)]
    token_budgets = [(None, tokens) for tokens in (9, 400, 1500, 5000)]
    for calls, tokens in call_budgets + token_budgets:
        engine = SimulatedEngine(make_random_solver(0.5, 2), chat)
        episode = run_refined_episode(
            engine, count_after_concurrent_calls, method=method, batch=4, calls=calls, tokens=tokens, steps=2
        )
        assert len(engine.requests) == len(episode.turns) <= (calls or np.inf)
        assert sum(sum(turn.usage) for turn in episode.turns) <= (tokens or np.inf)
        assert bool(episode.answer) == (calls != 1 and tokens != 9)


def test_reply_truncated_by_the_token_budget_gives_no_answer(chat):
    def run_episode(**settings):
        return run_refined_episode(SimulatedEngine(make_scripted_solver("good good"), chat), **settings)

    required_tokens = sum(run_episode(method="none").turns[0].usage)
    assert run_episode(tokens=required_tokens).answer == "2"
    assert run_episode(tokens=required_tokens - 1).answer == ""


@pytest.mark.parametrize("method", METHODS)
def test_timeout_returns_the_best_answer_so_far(method):
    attempt_indices = itertools.count()
    canceled_indices = []

    async def block_after_first_attempt(task, team):
        index = next(attempt_indices)
        if index:
            try:
                await asyncio.Event().wait()
            finally:
                canceled_indices.append(index)
        return await count_good_parts(task, team)

    engine = SimulatedEngine(make_scripted_solver("good bad"))
    episode = run_refined_episode(engine, block_after_first_attempt, method=method, calls=None, seconds=0.1)
    assert (episode.answer, get_stop_reason(episode)) == ("1", "seconds")
    assert canceled_indices


def test_server_budget_caps_the_request_budget():
    capped = RefineConfig(method="marine", calls=None, tokens=9, seconds=9).with_budget_limits(
        RefineConfig(calls=5, seconds=20)
    )
    assert (capped.method, capped.calls, capped.tokens, capped.seconds) == ("marine", 5, 9, 9)


@pytest.mark.parametrize("method", METHODS)
def test_gold_answer_is_hidden_from_the_workflow_and_the_operator(method):
    async def assert_gold_answer_hidden(task, team):
        assert not task.answers
        assert not team.can_check
        assert not team.sub().can_check
        with pytest.raises(UserError):
            await team.check("1")
        return await count_good_parts(task, team)

    engine = SimulatedEngine(make_random_solver(0.5, 2))
    assert run_refined_episode(engine, assert_gold_answer_hidden, method=method).answer
    assert not any("gold" in text for text in engine.chat.texts)


def test_outage_fails_the_episode_without_a_score():
    def raise_outage(prompt):
        raise Outage("down")

    episode = run_refined_episode(SimulatedEngine(make_scripted_solver("bad", "good"), choice=raise_outage))
    assert (episode.error, episode.scores) == ("down", {})


def test_candidates_run_concurrently_differ_and_share_the_reference_as_a_prefix(chat):
    engine = SimulatedEngine(make_random_solver(0.3, 2), chat)
    episode = run_refined_episode(engine, batch=4, rounds=2, steps=2)
    turns = [episode.turns[note["turns"][0]] for note in get_notes(episode, "attempt")[4:]]
    shared_length = min(
        next(index for index, (a, b) in enumerate(zip(turn.prompt, turns[0].prompt, strict=False)) if a != b)
        for turn in turns[1:3]
    )
    assert "Step 2: part 2" in chat.decode(turns[0].prompt[:shared_length].tolist())
    assert engine.max_running_count == 4
    assert len({(turn.message, turn.temperature) for turn in turns}) == 4


def test_turns_are_recorded_as_sampled_and_only_solver_turns_are_trained(chat, tmp_path):
    engine = SimulatedEngine(make_random_solver(0.5, 2), chat)
    task = Task("t", TASK.question, ("2",))
    roles = {"solver": {"temperature": 0.4, "system": "Solve."}}
    episodes = run_refined_episodes(engine, 6, rounds=2, steps=2, task=task, roles=roles)
    turns = [turn for episode in episodes for turn in episode.turns]
    expected = sorted(
        (request.prompt.tolist(), request.temperature, request.temperature > 0) for request in engine.requests
    )
    assert sorted((turn.prompt.tolist(), turn.temperature, turn.trainable) for turn in turns) == expected
    assert all((turn.role == "solver") == ("Solve." in chat.decode(turn.prompt.tolist())) for turn in turns)

    samples = assign_credit([Group(0, episodes)], CreditConfig(balance="none"), seed=0)
    trained = {(sample.role, round(float(sample.temperatures[0]), 1)) for sample in samples}
    assert trained == {("solver", 0.4), ("solver", 0.7), ("solver", 1.0)}
    for episode in episodes:
        assert [turn.index for turn in episode.turns] == list(range(len(episode.turns)))
        assert len({turn.agent for turn in episode.turns}) == len(episode.turns)
        solver_turns = sort_turns_topologically(episode)
        first_round, second_round = solver_turns[:2], solver_turns[2:]
        assert not any(turn.after for turn in first_round)
        assert len(second_round) == 2
        assert all("operator" in {episode.turns[index].role for index in turn.after} for turn in second_round)

    write_episodes(tmp_path / "episodes.parquet", [(Group(0, episodes), None)])
    assert next(read_groups(tmp_path / "episodes.parquet"))[0].episodes[0].notes == episodes[0].notes


def test_samples_of_a_refined_episode_have_the_model_logprobs_on_a_real_engine(model):
    engine = TransformersEngine(EngineSpec(model(), "float32", 2048))
    reference_model = tiny.load_reference_model(model())
    settings = {
        "roles": {"a": {"max_tokens": 4}},
        "refine": {"method": "marine", "rounds": 2, "steps": 1, "max_tokens": 32},
    }
    episodes = run_configured_workflow(settings, TASK, {"a": engine.generate}, model(), episode_count=2)
    samples = assign_credit([Group(0, episodes)], CreditConfig(balance="none"), seed=0, keep_all=True)
    assert len(samples) == 8
    assert len({len(sample.tokens) for sample in samples}) > 2
    for sample in samples:
        temperature = float(sample.temperatures[0])
        expected = tiny.compute_reference_logprobs(reference_model, sample.tokens.tolist(), temperature)
        assert sample.logprobs == pytest.approx(expected[sample.targets - 1].detach().numpy(), abs=1e-4)


def test_with_mars_only_system2_receives_the_reference(chat):
    async def search(query: str):
        return [Passage("p", "Belmar", "Its mayor is Tam Dor.")]

    def reply_as_system2(prompt):
        if "Divide the work" in prompt:
            return json.dumps({"steps": [{"claim": "Tam", "evidence": "", "needs": [], "confidence": "high"}]}) + END
        return "Tam Dor\n" if prompt.endswith("Answer:") else " mayor\n"

    async def run_mars_with_prefill(task, team):
        return await mars(task, team, prefill=("Search:", "Answer:"))

    engines = {"system1": ScriptedEngine(chat, "Tam Dor.\n"), "system2": ScriptedEngine(chat, reply_as_system2)}
    wrapper = RefinementWrapper(RefineConfig(method="marine", rounds=2))
    request = RolloutRequest(0, Task("t", "Who?", ("Tam Dor",)), 1, 0, wrapper=wrapper)
    (episode,) = run_workflow(run_mars_with_prefill, engines, {"search": search}, request=request).episodes
    assert (episode.reward, episode.counts["attempts"], episode.counts["unreadable"]) == (1, 4, 0)
    assert {turn.role for turn in episode.turns if "Earlier work" in turn.message} == {"system2"}
    assert [call.role for call in episode.calls] == ["system2"] * 4


def test_operator_truncates_a_long_transcript_to_fit_its_context(chat):
    engine = SimulatedEngine(lambda *_: "part 1 is good " + "and so on " * 150, chat)
    episode = run_refined_episode(engine, roles={"solver": {"max_context": 900, "max_tokens": 800}}, rounds=1, steps=2)
    assert (episode.counts["operator_requests"], episode.counts["unreadable"]) == (1, 0)
    assert all(len(request.prompt) + request.max_tokens <= 900 for request in engine.requests)


def test_self_consistency_returns_the_majority_answer_and_the_oracle_scores_the_best_attempt():
    engine = SimulatedEngine(make_scripted_solver("bad", "good good", "good", "good", "bad bad good"))
    task = Task("t", "?", ("2",))
    episode = run_refined_episode(engine, method="self-consistency", calls=5, task=task, score_oracle=True)
    assert (episode.answer, len(episode.turns), episode.reward, episode.scores["ceiling/em"]) == ("1", 5, 0, 1)


def test_best_of_n_prefers_the_judge_selection_to_the_majority():
    def select_answer_two(prompt, properties):
        return {"reason": "", "best": 1 if "Candidate 1: 2" in prompt else 2}

    engine = SimulatedEngine(make_scripted_solver("bad", "good good", "bad"), best=select_answer_two)
    episode = run_refined_episode(engine, method="best-of-n", calls=6)
    assert episode.answer == "2"
    assert [turn.role for turn in episode.turns] == ["solver"] * 5 + ["operator"]


def test_self_refine_revises_until_the_feedback_reports_no_error():
    engine = SimulatedEngine(make_scripted_solver("bad bad", "bad bad", "good good"))
    episode = run_refined_episode(engine, method="self-refine")
    assert episode.answer == "2"
    assert [turn.after for turn in episode.turns] == [(), (0,), (1,), (2,), (3,), (4,)]
    assert "fix the bad parts" in episode.turns[2].message
