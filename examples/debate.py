"""Two solvers read the same passages, and a judge selects the final answer. Run: marl train examples/debate.yaml"""

import asyncio

import marl


async def debate(task: marl.Task, team: marl.Team, *, solvers: int = 2) -> str:
    passages = await team.call("search", query=task.question)
    prompt = "\n".join([*(passage.text for passage in passages), task.question])
    drafts = await asyncio.gather(*(team.agent("solver").ask(prompt) for _ in range(solvers)))
    judge = team.agent("judge", system="Give the right answer, in as few words as possible.")
    verdict = await judge.ask("\n".join([*(draft.content for draft in drafts), task.question]), after=drafts)
    return verdict.content
