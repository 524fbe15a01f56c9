"""The messages with which the built-in workflows give a task to an agent."""

from collections.abc import Sequence

from marl.inference.messages import Message, parse_messages
from marl.records import Task


def build_task_prompt(task: Task, *additions: str) -> list[Message]:
    """Return the task's messages, or else its question, followed by the lines `additions`.

    A last message that is only the question is labeled, so that a system message does not change a trained format.
    """
    messages = list(parse_messages(task.messages)) or [Message("user", task.question)]
    if messages[-1].role == "user" and task.question.endswith(messages[-1].content):
        messages[-1] = Message("user", f"Question: {messages[-1].content}")
    return append_user_text(messages, "\n".join(additions))


def append_user_text(messages: Sequence[Message], text: str) -> list[Message]:
    """Return `messages` with `text` as a new line of the last message if that is a user's, or as a new message."""
    if not text:
        return list(messages)
    if messages and messages[-1].role == "user":
        return [*messages[:-1], Message("user", f"{messages[-1].content}\n{text}")]
    return [*messages, Message("user", text)]
