"""Asks the operator's model which of two claims is better, and reads its answer from log-probabilities."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from marl.agents.agent import Agent
from marl.agents.budget import OutOfBudget
from marl.errors import BadCall, ContextFull
from marl.inference.openai_client import TokenEstimator
from marl.records import Passage, Turn
from marl.system.concurrency import gather_or_cancel
from marl.workflows.refine.attempts import AttemptRunner
from marl.workflows.refine.claims import Claim
from marl.workflows.refine.reasoning_graph import ANSWER_STEP_ID, extract_answer, normalize_answer
from marl.workflows.refine.structured_output import OPERATOR_ROLE, JsonRequester, make_enum_schema, make_object_schema
from marl.workflows.tool_call_formats import get_main_parameter

SYSTEM_PROMPT = "You compare two options. Reply with the better one, word for word."
CRITERION_PROMPTS = {
    "logical": "Which option meets all conditions of the question?",
    "factual": "Which option has the most authoritative evidence?",
    "overall": "Which option is right?",
}
REPLY_PREFILL = "Answer:"
OPERATOR_CHOICE_NOTE_KIND = "operator_choice"
TOOL_CALL_TEMPLATE = (
    'Which call would show the right option? Tools:\n{}\nWrite {{"tool", "input"}}, where the tool may be none.'
)
MAX_LOG_ODDS = 16.0
"""A float32 probability cannot express higher log-odds."""
TEXT_REPLY_LOG_ODDS = math.log(99)
"""The log-odds of an option that the model selected in text, without a probability."""
REPLY_MARGIN_TOKENS = 4
"""A sampled reply may be this much longer than the longer option."""


@dataclass(frozen=True)
class ComparisonPrompt:
    """A request to choose between two claims, in one order."""

    claims: tuple[Claim, Claim]
    message: str
    choices: tuple[str, str]
    """The reply after `REPLY_PREFILL` that selects each claim."""


class Judge:
    """Compares pairs of claims about one task. A repeated comparison is cached, so that noise gets no retries."""

    def __init__(self, runner: AttemptRunner, requester: JsonRequester) -> None:
        self.team = runner.team.sub()
        self._runner = runner
        self._requester = requester
        self._tools = {tool.name: tool for tool in self.team.tools if get_main_parameter(tool)}
        self._log_odds_cache: dict[tuple[str, ...], float | None] = {}

    @property
    def system_prompt(self) -> str:
        configured = self._create_agent().config.system
        return configured if self._requester.role == OPERATOR_ROLE and configured is not None else SYSTEM_PROMPT

    async def compare_claims(
        self, first: Claim, second: Claim, criterion: str, attempt_offset: int, after: Sequence[Turn]
    ) -> float | None:
        """Return the log-odds that `first` is better than `second`, or None if the model gave no usable reply.

        The result is the mean over both orders of the options, which cancels a position bias. `criterion` is a key of
        `CRITERION_PROMPTS`, and `attempt_offset` selects the attempt of each claim whose tool results are shown.
        """
        if first.key > second.key:
            log_odds = await self.compare_claims(second, first, criterion, attempt_offset, after)
            return None if log_odds is None else -log_odds
        cache_key = (criterion, first.key, first.grounds, second.key, second.grounds)
        if cache_key not in self._log_odds_cache:
            results, tool_turns = await self._call_tool((first, second), after) if criterion == "factual" else ([], [])
            prompts = self.build_prompts(first, second, criterion, attempt_offset, results)
            forward, backward = await gather_or_cancel(
                self._request_log_odds(prompt, tool_turns or after) for prompt in prompts
            )
            self._log_odds_cache[cache_key] = None if forward is None or backward is None else (forward - backward) / 2
        return self._log_odds_cache[cache_key]

    def build_prompts(
        self,
        first: Claim,
        second: Claim,
        criterion: str,
        attempt_offset: int = 0,
        extra_results: Sequence[str | Sequence[Passage]] = (),
    ) -> list[ComparisonPrompt]:
        """Return the prompts for both orders of two claims. They start with the same evidence, to share a prefix."""
        requester = self._requester
        attempts = (claim.attempts[attempt_offset % len(claim.attempts)] for claim in (first, second))
        results = [*(call.result for attempt in attempts for call in attempt.calls), *extra_results]
        question = f"Question: {self._runner.task.question}"
        fixed_text = f"{CRITERION_PROMPTS[criterion]}\nOption: \nGrounds: \nOption: \nGrounds: \n{question}"
        available_tokens = self._create_agent().room(fixed_text, REPLY_PREFILL) - REPLY_MARGIN_TOKENS
        # The options and the reply, which repeats one, take at most three quarters of the available tokens.
        option_limit = min(requester.config.max_tokens, available_tokens // 4)
        options = {
            claim: requester.tokenizer.truncate(extract_answer(claim.step.claim), option_limit)
            for claim in (first, second)
        }
        available_tokens -= 3 * max(map(requester.tokenizer.size, options.values()))
        first_grounds, second_grounds, *evidence = requester.truncate_sections(
            [first.grounds, second.grounds, *requester.format_tool_results(results)], available_tokens
        )
        grounds = {first: first_grounds, second: second_grounds}

        def build_prompt(claims: tuple[Claim, Claim]) -> ComparisonPrompt:
            lines = [*evidence, CRITERION_PROMPTS[criterion]]
            for claim in claims:
                lines.append(f"Option: {options[claim]}")
                if grounds[claim]:
                    lines.append(f"Grounds: {grounds[claim]}")
            choices = (f" {options[claims[0]]}\n", f" {options[claims[1]]}\n")
            return ComparisonPrompt(claims, "\n".join([*lines, question]), choices)

        return [build_prompt((first, second)), build_prompt((second, first))]

    def _create_agent(self) -> Agent:
        """Return a new agent. It is trainable, and has the role's `system`, only if the role is `OPERATOR_ROLE`."""
        role = self._requester.role
        return self.team.agent(role, SYSTEM_PROMPT, alias=None if role == OPERATOR_ROLE else OPERATOR_ROLE)

    async def _request_log_odds(self, prompt: ComparisonPrompt, after: Sequence[Turn]) -> float | None:
        """Return the log-odds of the first option of `prompt`, or None if the budget or the reply allows none.

        In training, a choice between answers is sampled as text, because a constrained turn cannot be trained.
        """
        agent = self._create_agent()
        tokenizer = self._requester.tokenizer
        is_answer = prompt.claims[0].step.id == ANSWER_STEP_ID
        is_sampled = self._runner.trains_operator and is_answer and agent.config.temperature > 0
        is_endpoint = isinstance(tokenizer, TokenEstimator)
        max_tokens = 1
        if is_endpoint:  # Its model may reason first.
            max_tokens = self._requester.config.max_tokens
        elif is_sampled:
            max_tokens = max(map(tokenizer.size, prompt.choices)) + REPLY_MARGIN_TOKENS
        has_multiline_option = any("\n" in choice.strip() for choice in prompt.choices)
        selected_index = None
        try:
            turn = await agent.ask(
                prompt.message,
                prefill=REPLY_PREFILL,
                stop=() if has_multiline_option else ("\n",),
                after=after,
                max_tokens=max_tokens,
                temperature=None if is_sampled else 0,
                choices=None if is_sampled else prompt.choices,
            )
        except OutOfBudget:
            return None
        except ContextFull:
            pass
        else:
            selected_index = _find_choice(turn.content, prompt.choices)
            if is_sampled:
                answers = [claim.step.claim for claim in prompt.claims]
                self.team.note(OPERATOR_CHOICE_NOTE_KIND, turn=turn.index, answers=answers, selected=selected_index)
        self.team.count("operator_requests")
        self.team.count("unreadable", selected_index is None)
        if selected_index is None:
            return None
        log_odds = TEXT_REPLY_LOG_ODDS if is_sampled or is_endpoint else compute_log_odds(float(turn.logprobs[0]))
        return -log_odds if selected_index else log_odds

    async def _call_tool(
        self, claims: Sequence[Claim], after: Sequence[Turn]
    ) -> tuple[list[str | Sequence[Passage]], list[Turn]]:
        """Let the model make one tool call that tests `claims`. Return its result, and the turn that requested it."""
        config = self._requester.config
        if not (self._tools and config.evidence_tokens and config.steps):
            return [], []
        requester = JsonRequester(self._runner, self.team)
        tool_descriptions = "\n".join(f"{name}: {tool.description}" for name, tool in self._tools.items())
        schema = make_object_schema(
            tool=make_enum_schema([*self._tools, "none"]), input=requester.make_string_schema(2)
        )
        options = [f"Option: {claim.step.claim}" for claim in claims]
        reply = await requester.request_json(options, TOOL_CALL_TEMPLATE.format(tool_descriptions), schema, after)
        if not reply or reply["tool"] not in self._tools:
            return [], requester.team.turns
        tool = self._tools[reply["tool"]]
        try:
            result = await requester.team.call(tool.name, **{get_main_parameter(tool): reply["input"]})
        except BadCall as error:
            self.team.count("bad_calls")
            result = f"Error: {error}"
        return [result], requester.team.turns


def compute_log_odds(logprob: float) -> float:
    """Return ln(p / (1 - p)) for p = exp(`logprob`), at most `MAX_LOG_ODDS`."""
    return logprob - math.log(max(-math.expm1(logprob), math.exp(-MAX_LOG_ODDS)))


def _find_choice(reply: str, choices: Sequence[str]) -> int | None:
    """Return the index of the choice that `reply` repeats, or None if it repeats neither."""
    normalized_choices = list(map(normalize_answer, choices))
    normalized_reply = normalize_answer(reply)
    return normalized_choices.index(normalized_reply) if normalized_reply in normalized_choices else None
