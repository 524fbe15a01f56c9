"""Removal of reasoning from text that was not parsed with a model's chat format, such as a file of predictions."""


def strip_reasoning(text: str) -> str:
    """Return `text` without its `<think>` reasoning, which counts neither as a tool call nor as an answer."""
    return text.rpartition("</think>")[2].partition("<think>")[0]
