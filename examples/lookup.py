"""A minimal retrieval workflow: search for the question, then answer from the results in one model call."""

import marl

SYSTEM_PROMPT = "Answer the question from the passage, in as few words as possible."


async def lookup(task: marl.Task, team: marl.Team) -> str:
    passages = await team.call("search", query=task.question)
    context = "\n".join(f"{passage.title}: {passage.text}" for passage in passages)
    message = f"Passage: {context}\nQuestion: {task.question}"
    turn = await team.agent("reader", SYSTEM_PROMPT).ask(message, prefill='The answer is "', stop=('"', "\n"))
    return turn.content.strip()
