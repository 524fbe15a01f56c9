"""Reading of each row's question and chat prompt."""

from typing import Any

from marl.data.columns import PROMPT, QUESTION, Column, Row, format_scalar, is_blank
from marl.data.tasks.messages import get_last_user_text, is_chat, parse_messages
from marl.data.tasks.serialized import reject_serialized_object
from marl.data.tasks.table import Record, Table, fill_blank_cells
from marl.errors import UserError

INSTRUCTION = Column("question", ("instruction",))
INSTRUCTION_INPUT = Column("question", ("input", "context"))
BODY = Column("question", ("body",))
EQUATION = Column("equation", ("equation",))
SYSTEM = Column("system message", ("system system_prompt system_message",))
HISTORY = Column("history", ("history",))
_PROMPT_BESIDE_QUESTION = Column("prompt", PROMPT.name_tiers, PROMPT.setting)
_QUESTION_OF_PROGRAM = Column("question", ("text",))
_SEARCH_R1_INSTRUCTION = "<search> query </search>"


def read_prompts(table: Table) -> None:
    """Set each record's `question` and `messages`, and its `answer_cell` if a chat ends with the assistant's reply.

    Both stay empty if the file has neither a question column nor a prompt column.
    """
    if name := table.options.question_column:
        question_cells = table.read_named_cells(QUESTION, name)
        prompt_cells = question_cells
    else:
        question_cells = _read_question_cells(table)
        prompt_cells = _read_prompt_cells(table, question_cells)
    for record, question_cell, prompt_cell in zip(table.iter_records(), question_cells, prompt_cells, strict=True):
        if isinstance(question_cell, str) and (prompt_cell is None or prompt_cell is question_cell):
            record.question = _format_question(question_cell, table)
        else:
            _parse_prompt(record, question_cell, prompt_cell, table)
    _prepend_body(table)


def add_system_and_history(table: Table) -> None:
    """Give each record the system message and the earlier turns that Alpaca's layout stores in separate columns."""
    if not (SYSTEM.find_keys(table.keys) or HISTORY.find_keys(table.keys)):
        return
    cells = zip(table.read_cells(SYSTEM), table.read_cells(HISTORY), strict=True)
    for record, (system, history) in zip(table.iter_records(), cells, strict=True):
        earlier_messages = _parse_history(history)
        if not is_blank(system) and not any(message["role"] == "system" for message in record.messages):
            earlier_messages.insert(0, {"role": "system", "content": format_scalar(system)})
        if earlier_messages and record.question:
            record.messages = [*earlier_messages, *(record.messages or [{"role": "user", "content": record.question}])]


def prepend_column(table: Table, column: Column, separator: str) -> None:
    """Start each question with the text in `column`, if the file has it and the question does not contain it."""
    keys = column.find_keys(table.keys)
    if not keys or any(isinstance(record.row.get(keys[0]), list | dict) for record in table.records):
        return
    table.add_transformation(f"put {keys[0]!r} before the question")
    for record, cell in zip(table.iter_records(), table.read_cells(column), strict=True):
        text = format_scalar(cell)
        if text not in record.question:
            record.question = f"{text}{separator}{record.question}"


def append_to_question(record: Record, text: str) -> None:
    """Append a line of `text` to the question, and to the chat's last message if it is only the question."""
    if record.messages and record.messages[-1]["content"].strip() == record.question:
        append_to_last_message(record, text)
    record.question = f"{record.question}\n{text}"


def append_to_last_message(record: Record, text: str) -> None:
    *earlier_messages, last_message = record.messages
    record.messages = [*earlier_messages, last_message | {"content": f"{last_message['content']}\n{text}"}]


def _read_question_cells(table: Table) -> list[Any]:
    """Return each record's question without the instructions of its prompt, or None if it has only a prompt."""
    keys = QUESTION.find_keys(table.keys)
    instruction_keys = INSTRUCTION.find_keys(keys)
    input_keys = INSTRUCTION_INPUT.find_keys(keys if table.options.is_version_1 else table.keys)
    if instruction_keys and input_keys:
        table.add_transformation(f"joined {instruction_keys[0]!r} and {input_keys[0]!r}")
        parts = zip(table.read_cells(INSTRUCTION), table.read_cells(INSTRUCTION_INPUT), strict=True)
        return [
            "\n\n".join(dict.fromkeys(filter(None, map(format_scalar, row_parts))))
            for _, row_parts in zip(table.iter_records(), parts, strict=True)
        ]
    if not keys and "test_list" in table.keys:
        keys = _QUESTION_OF_PROGRAM.find_keys(table.keys)
    return fill_blank_cells(table.read_cells(QUESTION, keys), lambda: table.read_extra_info("question", "question"))


def _read_prompt_cells(table: Table, question_cells: list[Any]) -> list[Any]:
    """Return each record's prompt, as a chat or as text, or None if the question stands alone."""
    if all(map(is_blank, question_cells)):
        return table.read_cells(PROMPT)
    cells = table.read_cells(_PROMPT_BESIDE_QUESTION)
    pairs = list(zip(question_cells, cells, strict=True)) if PROMPT.find_keys(table.keys) else []
    if table.options.is_version_1:
        return [prompt if is_blank(question) else None for question, prompt in pairs] or cells
    if pairs and all(_SEARCH_R1_INSTRUCTION in str(prompt) and not is_blank(question) for question, prompt in pairs):
        del table.used_keys[_PROMPT_BESIDE_QUESTION.label]
        table.add_transformation("left out the prompt, which describes Search-R1's tool syntax")
        return [None] * len(cells)
    texts = [(question, prompt) for question, prompt in pairs if isinstance(question, str) and isinstance(prompt, str)]
    if 2 * sum(question.strip() not in prompt for question, prompt in texts if prompt) > len(texts):
        keys = [*table.used_keys[QUESTION.label], *PROMPT.find_keys(table.keys)]
        raise UserError(
            f"both {keys[0]!r} and {keys[-1]!r} could be the question; "
            "choose one with data.question_column=NAME, or combine them with data.mapper"
        )
    return cells


def _parse_prompt(record: Record, question_cell: Any, prompt_cell: Any, table: Table) -> None:
    """Set the fields of a record that has a prompt, or whose question is not a plain string."""
    if is_chat(question_cell):
        question_cell, prompt_cell = None, question_cell
    if isinstance(question_cell, dict):  # Natural Questions and ARC
        question_cell = question_cell.get("stem", question_cell.get("text", question_cell))
    question = _format_question(question_cell, table)
    if not is_chat(prompt_cell):
        prompt = _format_question(prompt_cell, table)
        record.question = question or prompt
        if prompt and prompt != record.question:
            record.messages = [{"role": "user", "content": prompt_cell}]
            record.has_text_prompt = True
        return
    messages = parse_messages(prompt_cell)
    if messages[-1]["role"] == "assistant":
        record.answer_cell = messages.pop()["content"]
    user_text = get_last_user_text(messages)
    if question and not user_text:
        messages.append({"role": "user", "content": question})
    record.question = question or _format_question(user_text, table)
    record.messages = messages


def _format_question(cell: Any, table: Table) -> str:
    question = format_scalar(cell).replace("\N{NO-BREAK SPACE}", " ")
    if table.is_csv or question.startswith("[{"):
        reject_serialized_object(question, "question")
    return question


def _prepend_body(table: Table) -> None:
    """Start each question with the facts of its word problem, which SVAMP and ASDiv store in `body`."""
    if table.options.is_version_1:
        is_word_problem = bool(EQUATION.find_keys(table.keys))
    else:
        is_word_problem = not table.options.question_column and any(record.question for record in table.records)
    if is_word_problem:
        prepend_column(table, BODY, " ")


def _parse_history(history: Any) -> list[Row]:
    """Return the messages of a chat, or of a list of pairs of a user's message and the assistant's reply."""
    if is_blank(history) or history in ([], "[]"):
        return []
    if is_chat(history):
        return parse_messages(history)
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise UserError(f"the history ({history!r:.40}) is not a list of messages or of pairs; use data.mapper")
    turns = (zip(("user", "assistant"), pair, strict=True) for pair in history)
    return [{"role": role, "content": format_scalar(text)} for turn in turns for role, text in turn]
