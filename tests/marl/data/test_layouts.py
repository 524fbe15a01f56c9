"""The layouts of popular datasets: what reaches the prompt, the gold answers and the metadata."""

import contextlib
import json

import pandas
import pytest

import marl
from marl.api.tasks import load_tasks
from marl.config import load_config
from marl.data.tasks.loader import format_task_row
from marl.data.tasks.split import compute_task_digest
from marl.errors import UserError

SYSTEM = {"role": "system", "content": "Be brief."}
VERL_GSM8K = {
    "data_source": "openai/gsm8k",
    "prompt": [SYSTEM, {"role": "user", "content": 'What is 6 * 7? Put the answer after "####".'}],
    "ability": "math",
    "reward_model": {"style": "rule", "ground_truth": "42"},
    "extra_info": {
        "index": 7,
        "question": "What is 6 * 7?",
        "answer": "Six sevens.\n#### 42",
        "tools_kwargs": {"check": {"ground_truth": "42", "timeout": 3}},
    },
}
COLORS = ["red", "green", "blue", "gray"]


def read_rows(rows, *overrides):
    return marl.data_show(rows, *overrides, quiet=True)


def make_answer_rows(*answers, **columns):
    return [{"question": f"q{index}", "answer": answer, **columns} for index, answer in enumerate(answers)]


def test_verl_row_keeps_its_whole_prompt_and_shows_workflows_no_gold_column():
    (task,) = read_rows([VERL_GSM8K])
    assert (task.id, task.question, task.answers, task.source) == ("7", "What is 6 * 7?", ("42",), "openai/gsm8k")
    assert task.messages == VERL_GSM8K["prompt"]
    assert task.metadata == {key: value for key, value in VERL_GSM8K.items() if key != "prompt"}
    redacted_task = task.redact_answers()
    assert "42" not in repr(redacted_task)
    assert redacted_task.metadata["extra_info"]["tools_kwargs"] == {"check": {"timeout": 3}}
    redacted_task.metadata["extra_info"].clear()
    redacted_task.messages[0].clear()
    assert task.metadata["extra_info"] and task.messages[0]


def test_search_r1_prompt_is_left_out_unless_it_is_selected():
    prompt = [{"role": "user", "content": "Call a search engine by <search> query </search>. Question: Who?"}]
    rows = [{"question": "Who?", "golden_answers": ["Ada"], "prompt": prompt}]
    assert [(task.question, task.messages) for task in read_rows(rows)] == [("Who?", [])]
    assert read_rows(rows, "data.question_column=prompt")[0].messages == prompt


@pytest.mark.parametrize(
    ("row", "visible_keys"),
    [
        (
            {"answer": "Ada", "obj": "Ada", "subj": "Notes", "o_aliases": "[]", "answer_type": "name"},
            "subj answer_type",
        ),
        ({"output": "Ada", "text": "### Response:\nAda", "context": "Ada wrote them."}, "context"),
        ({"answer": "7", "work": "So it is $\\boxed{7}$.", "cot_content": "?", "level": "17"}, "level"),
        ({"test_list": ["assert f()"], "code": "def f(): ...", "starter_code": "def f():"}, "starter_code"),
        ({"correct_answer": "x", "distractor1": "y", "support": "Since x.", "topic": "t"}, "topic"),
        ({"choices": ["x", "y"], "answer": "B", "answer_index": 1}, "choices"),
    ],
)
def test_workflow_sees_only_the_columns_that_give_no_answer_away(row, visible_keys):
    (task,) = read_rows([{"question": "Who?", **row}])
    assert task.metadata == row
    assert list(task.redact_answers().metadata) == visible_keys.split()


def test_object_written_as_text_is_redacted_if_it_has_a_gold_key():
    row = {"question": "q", "answer": "42", "extra_info": '{"answer": "6 * 7", "index": 1}', "tags": '{"level": 1}'}
    (task,) = read_rows([row])
    assert task.redact_answers().metadata == {"tags": '{"level": 1}'}


def test_column_that_a_setting_selects_as_the_answer_is_redacted():
    (task,) = read_rows(
        [{"question": "q", "meta": {"Short": ["a", "b", "c"], "level": 1}}], "data.answer_column=meta.short"
    )
    assert task.redact_answers().metadata == {"meta": {"level": 1}}


@pytest.mark.parametrize(
    ("row", "question", "roles"),
    [
        ({"instruction": "Sort.", "input": "b a"}, "Sort.\n\nb a", ""),
        ({"instruction": "Sort.", "context": ""}, "Sort.", ""),
        ({"body": "Tom has 3.", "question": "How many?", "formula": "3"}, "Tom has 3. How many?", ""),
        ({"article": "It is a.", "question": "Which?", "options": ["a", "b"]}, "It is a.\n\nWhich?\nA. a\nB. b", ""),
        ({"system_prompt": "Be brief.", "question": "q"}, "q", "system user"),
        ({"instruction": "q", "input": "", "history": [["Hi.", "Hello."]]}, "q", "user assistant user"),
        ({"problem": "q", "prompt": "q Box the answer."}, "q", "user"),
    ],
)
def test_every_part_of_the_prompt_is_kept(row, question, roles):
    (task,) = read_rows([{**row, "output": "a"}])
    assert (task.question, [message["role"] for message in task.messages]) == (question, roles.split())


@pytest.mark.parametrize(
    "columns",
    [
        {"Correct Answer": "green", **{f"Incorrect Answer {index}": COLORS[index] for index in (0, 2, 3)}},
        {"correct_answer": "green", "incorrect_answers": ["red", "blue", "gray"]},
        {**{f"Choice {index}": color for index, color in enumerate(COLORS, 1)}, "Answer": "b"},
        {**dict(zip(["opa", "opb", "opc", "opd"], COLORS, strict=True)), "cop": "B"},
        {"options": [f"{letter}){color}" for letter, color in zip("ABCD", COLORS, strict=True)], "correct": "B"},
        {"options": dict(zip("ABCDE", [*COLORS, None], strict=True)), "answer": "green", "answer_idx": "B"},
        {"choices": COLORS, "labels": ["1", "2", "3", "4"], "answer": "2"},
        {"endings": COLORS, "label": 1},
        {"question": "Which?\nOptions:\n(A) red\n(B) green\n(C) blue\n(D) gray", "target": "(B)"},
        {"question": "Which?\nA. red\nB. green\nC. blue\nD. gray", "choices": COLORS, "answer": "B. green"},
    ],
)
def test_options_are_listed_once_and_the_right_one_is_the_answer(columns):
    (task,) = read_rows([{"question": "Which?", **columns}])
    assert sorted(task.options) == sorted(COLORS)
    assert [task.question.count(color) for color in COLORS] == [1] * 4
    assert task.answers == ("ABCD"[task.options.index("green")], "green")


def test_right_option_has_no_fixed_position_among_its_distractors():
    rows = [{"question": f"q{index}", "correct_answer": "B", "distractor1": "A"} for index in range(20)]
    tasks = read_rows(rows)
    assert {task.answers[0] for task in tasks} == {"A", "B"}
    assert all(task.options["AB".index(*task.answers)] == "B" for task in tasks)


@pytest.mark.parametrize(
    ("answers", "answer_format", "expected"),
    [
        ([1, 4], None, ["red", "gray"]),
        (["1", "0"], None, ["green", "red"]),
        ([1, 2], None, ["green", "blue"]),
        (["1", "2"], "one_based", ["red", "green"]),
        ([1.0, 4.0], None, ["red", "gray"]),
    ],
)
def test_first_option_number_is_decided_from_all_rows(answers, answer_format, expected):
    tasks = read_rows(make_answer_rows(*answers, choices=COLORS), {"data.answer_format": answer_format})
    assert [task.answers[1] for task in tasks] == expected


@pytest.mark.parametrize(
    ("answers", "answer_format", "expected"),
    [
        (["Press reset.\n#### See also", "x"], None, [("Press reset.\n#### See also",), ("x",)]),
        (["So.\n#### -1,200", "So \\boxed{2}.", "3", "A proof\nwithout a box."], None, [("-1,200",), ("2",), ("3",)]),
        (["So.\n#### New York"], "solution", [("New York",)]),
        (["So \\boxed{2}."], "text", [("So \\boxed{2}.",)]),
        (['["a", "b"]', "c"], None, [('["a", "b"]',), ("c",)]),
        ([["a", "b"], ["c"]], None, [("a", "b"), ("c",)]),
        ([[3, 1, 2]], "text", [("[3, 1, 2]",)]),
        ([["a", "b"], "c"], "alternatives", [("a", "b"), ("c",)]),
        ([None, float("nan"), " ", [], "c"], None, [(), ("c",)]),
    ],
)
def test_answer_format_is_decided_from_all_rows(answers, answer_format, expected):
    tasks = read_rows(make_answer_rows(*answers), {"data.answer_format": answer_format})
    assert [task.answers for task in tasks] == expected


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (make_answer_rows([3, 1, 2]), "data.answer_format=text"),
        (make_answer_rows(["a", "b"], "c"), "data.answer_format=alternatives"),
        (make_answer_rows('["a", "b"]', '["c"]'), "data.answer_format=text"),
        (make_answer_rows("Changes:\n#### 2024", "Press\nreset."), "data.answer_format=solution"),
        (make_answer_rows(*[1, 2] * 20, choices=COLORS), "data.answer_format to zero_based"),
        (make_answer_rows("AC", choices=COLORS), "line 1: .* data.mapper"),
        ([{"prompt": "Translate.", "input": "cat", "output": "chat"}], "data.question_column=NAME, or .* data.mapper"),
    ],
)
def test_ambiguous_file_raises_an_error_that_names_the_setting(rows, message):
    with pytest.raises(UserError, match=message):
        read_rows(rows)


@pytest.mark.parametrize(
    "columns",
    [
        {"image_path": "1.jpg"},
        {"image_1": {"path": "1.jpg"}},
        {"prompt": [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "q0"}]}]},
    ],
)
def test_row_with_an_image_is_skipped(columns):
    first_row, second_row = make_answer_rows("a", "b")
    assert [task.question for task in read_rows([first_row | columns, second_row])] == ["q1"]


def test_layout_is_printed_in_one_line(capsys):
    marl.data_show(make_answer_rows("So.\n#### 1", topic="t"))
    (line,) = capsys.readouterr().err.splitlines()
    assert (
        "1 task: question from 'question'; answer from 'answer'; ignored except as task.metadata: 'topic'; took" in line
    )


def test_seeds_are_split_and_fingerprinted_by_their_columns():
    def load_seeds(first_seed, **settings):
        rows = pandas.DataFrame({"seed": range(first_seed, first_seed + 50), "target": 7})
        return load_tasks(load_config({"model": "m", "data": {"train": rows}, **settings}), training=True, quiet=True)

    game = {"workflow": "game.py:play", "roles": {"player": {}}}
    train_tasks, eval_tasks = load_seeds(0, **game)
    assert sorted(task.redact_answers().metadata["seed"] for task in train_tasks + eval_tasks) == list(range(50))
    assert train_tasks[0].redact_answers().metadata["target"] == 7 and not train_tasks[0].is_labeled
    assert compute_task_digest(train_tasks[:5]) != compute_task_digest(load_seeds(1000, **game)[0][:5])
    with pytest.raises(UserError, match=r"no question column \(found: seed, target\)"):
        load_seeds(0)


def test_built_in_reward_rejects_questions_without_answers():
    settings = {"model": "m", "data": {"eval": [{"question": "q", "antwort": "a"}]}}
    with pytest.raises(UserError, match=r"\(found: antwort\); choose one with data.answer_column"):
        load_tasks(load_config(settings), training=False, quiet=True)
    assert load_tasks(load_config(settings, ["reward=grader.py:grade"]), training=False, quiet=True)[1]


@pytest.fixture
def write_mapper(tmp_path):
    """Return a function that writes a mapper that returns an expression of `row`, and returns the override."""

    def write_mapper(expression):
        (tmp_path / "mapper.py").write_text(f"def convert(row):\n    return {expression}\n")
        return f"data.mapper={tmp_path}/mapper.py:convert"

    return write_mapper


def test_mapper_replaces_every_guess_and_skips_rows(write_mapper, caplog):
    rows = [{"q": "skip"}, {"q": "Why?", "a": "So.\n#### 1", "image": "1.jpg", "choices": ["x", "y"]}]
    (task,) = read_rows(rows, write_mapper("{'question': row['q'], 'answers': row['a']} if 'a' in row else None"))
    assert task == marl.Task("1", "Why?", ("So.\n#### 1",))
    assert task.metadata == rows[1] and "a" not in task.redact_answers().metadata
    assert "skipped 1 row with None from data.mapper" in caplog.text


def test_mapper_sets_messages_options_and_metadata(write_mapper):
    fields = {"messages": [SYSTEM, {"role": "user", "content": "q"}], "options": ["x", "y"], "answers": "y"}
    (task,) = read_rows([{"n": 1}], write_mapper(fields | {"metadata": {"target": "y", "solution": "s"}}))
    assert (task.messages[1]["content"], task.answers) == ("q\nA. x\nB. y", ("B", "y"))
    assert task.redact_answers().metadata == {"target": "y"}


@pytest.mark.parametrize(
    ("expression", "error_type", "message"),
    [
        ("{'answer': 1}", UserError, "line 1: data.mapper returned 'answer'.*answers"),
        ("{'answers': ''}", UserError, "empty answer"),
        ("'text'", UserError, "must return a dict"),
        ("row['missing']", KeyError, "Raised by data.mapper on .*line 1"),
    ],
)
def test_mapper_error_names_the_row(write_mapper, expression, error_type, message):
    with pytest.raises(error_type, match=message):
        read_rows([{"n": 1}], write_mapper(expression))


@pytest.mark.parametrize(
    "row", [VERL_GSM8K, {"question": "q", "choices": ["0", "A", "x\ny"], "answer": 2}, {"seed": 1}]
)
def test_curated_row_is_read_as_the_same_task(row):
    (task,) = read_rows([row])
    (copy,) = read_rows([json.loads(json.dumps(format_task_row(task)))])
    assert (copy, copy.metadata, copy.redact_answers().metadata) == (
        task,
        task.metadata,
        task.redact_answers().metadata,
    )


def test_reader_version_1_gives_the_digest_of_release_0_1_0():
    rows = [
        {"question": "q", "Correct Answer": "x\n#### See also", "Incorrect Answer 1": "y", "image_path": "1.jpg"},
        {"question": "r", "Correct Answer": None, "body": "b", "system": "s"},
        {"question": "s", "Correct Answer": '["a", "b"]', "prompt": [SYSTEM, {"role": "user", "content": "t"}]},
    ]
    digests = [compute_task_digest(read_rows(data, "data.reader_version=1")) for data in (rows, [VERL_GSM8K])]
    assert digests == ["1810c2412a2ce196", "0bb5ab49d38d2e42"]


def test_ask_hides_the_gold_columns_of_its_metadata(monkeypatch):
    monkeypatch.setattr("marl.api.evaluation.open_inference_plan", lambda *arguments: contextlib.nullcontext())
    monkeypatch.setattr("cluster.commands.answer_question", lambda plan, task, **options: marl.Episode(task))
    metadata = {"seed": 42, "reward_model": {"ground_truth": "42"}, "extra_info": {"index": 7, "answer": "#### 42"}}
    task = marl.ask({"model": "unused"}, "What is 6 * 7?", gold="42", metadata=metadata).task
    assert task.metadata == metadata
    assert task.redact_answers().metadata == {"seed": 42, "extra_info": {"index": 7}}
