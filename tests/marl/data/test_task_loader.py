"""Reading of tasks and predictions from every supported file format."""

import csv
import gzip
import io
import json
import random
import subprocess
import sys

import pandas
import pyarrow
import pyarrow.parquet
import pytest

from marl.data.readers import rows
from marl.data.tasks.loader import read_predictions, read_tasks
from marl.errors import UserError
from marl.records import Task
from tests.conftest import SHARED_DATA

FORMATS = ["json", "jsonl", "csv", "tsv", "parquet"]


def encode_records(records, suffix):
    if suffix == "json":
        return json.dumps(records, indent=1).encode()
    if suffix == "jsonl":
        return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records).encode()
    if suffix == "parquet":
        binary = io.BytesIO()
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), binary)
        return binary.getvalue()
    text = io.StringIO()
    writer = csv.DictWriter(text, records[0], delimiter="," if suffix == "csv" else "\t")
    writer.writeheader()
    writer.writerows(records)
    return text.getvalue().encode()


@pytest.fixture
def write_file(tmp_path):
    """Return a function that writes text or bytes to a file, and returns its path."""

    def write_file(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write_file


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize("zipped", [False, True])
def test_random_tasks_round_trip_through_every_format(write_file, suffix, zipped):
    rng = random.Random(0)

    def generate_text():
        return "x" + "".join(rng.choices("ab ,;|\t\n\"'\\[]é中\u2028", k=rng.randrange(12))) + "y"

    tasks = [
        Task(
            f"t{index // 2}",
            generate_text(),
            tuple(generate_text() + str(answer_index) for answer_index in range(index % 3)),
        )
        for index in range(200)
    ]
    content = encode_records(
        [{"id": task.id, "question": task.question, "answers": list(task.answers)} for task in tasks], suffix
    )
    path = write_file(f"q.{suffix}.gz", gzip.compress(content)) if zipped else write_file(f"q.{suffix}", content)
    assert read_tasks(path) == tasks


@pytest.mark.parametrize("suffix", [*FORMATS, "jsonl.gz"])
def test_corrupt_file_is_read_or_raises_a_one_line_error(write_file, suffix):
    rng = random.Random(1)
    content = encode_records(
        [{"question": f"q{index}", "answers": ["a", "b"]} for index in range(5)], suffix.removesuffix(".gz")
    )
    content = gzip.compress(content, mtime=0) if suffix.endswith(".gz") else content
    for _ in range(150):
        offset = rng.randrange(len(content))
        corrupted = (
            content[:offset]
            + bytes([rng.choice(b'\0\n"[]{},:x\xff')])
            + content[offset + rng.choice([0, 1, 9, 9999]) :]
        )
        try:
            read_tasks(write_file(f"q.{suffix}", corrupted))
        except UserError as error:
            assert "\n" not in str(error)


@pytest.mark.parametrize(
    ("fields", "answers"),
    [
        ({"Answer": " Oslo "}, ("Oslo",)),
        ({"answer": 0}, ("0",)),
        ({"answer": "Zu\u0308rich"}, ("Zürich",)),
        ({"answer": 18.0}, ("18",)),
        ({"answer": "18.0"}, ("18.0", "18")),
        ({"answers": ["2.0"]}, ("2.0",)),
        ({"answer": {"value": "<unk>", "aliases": ["x", "<unk>"]}}, ("x",)),
        ({"answer": "x; y"}, ("x; y",)),
        ({"Best Answer": "z", "Correct Answers": "x; y; z;", "Incorrect Answers": "w"}, ("z", "x", "y")),
        ({"best_answer": "z", "correct_answers": ["x; y"], "incorrect_answers": []}, ("z", "x; y")),
        ({"answer": False}, ("no",)),
        ({"answer": "[1, 2]"}, ("[1, 2]",)),
        ({"answer": "3 + 4 = 7\n#### 7"}, ("7",)),
        ({"answer": "half \ud83d"}, ("half ?",)),
        ({"goldenAnswers": ["x", "y", "x", ""]}, ("x", "y")),
        ({"answers": "['x' \"y's\"]"}, ("x", "y's")),
        ({"answer": "x", "answers": ["x"]}, ("x",)),
        ({"answer": "x", "answer_aliases": ["y"]}, ("x", "y")),
        ({"Answer": {"Value": "x", "Aliases": ["y"]}}, ("x", "y")),
        ({"answers": {"text": ["x"], "answer_start": [3]}}, ("x",)),
        ({"answers": {"text": [], "answer_start": []}}, ()),
        ({"answer": "x", "answerable": False}, ()),
        ({"answer": "x", "solution": "a long derivation"}, ("x",)),
        ({"reward_model": {"ground_truth": {"target": ["x"]}, "style": "rule"}}, ("x",)),
        ({"answer": "x", "answerable": "False"}, ()),
        ({"answers": ["No Answer Present."]}, ()),
        ({"answers": [], "plausible_answers": [{"text": "x"}], "is_impossible": True}, ()),
        ({"obj": "x", "o_aliases": '["y"]', "possible_answers": '["x", "y"]'}, ("x", "y")),
        ({"answer": {"aliases": ["y"], "normalized_aliases": ["z"], "value": "x", "type": "Entity"}}, ("x", "y")),
        ({"solution": r"Not \boxed{1} but $\boxed{\frac{1}{2} \}}$."}, (r"\frac{1}{2} \}",)),
        ({"solution": r"So $\boxed 5$."}, ("5",)),
        ({"completion": "x"}, ("x",)),
        ({"gt": "x", "response": "what a model said"}, ("x",)),
        ({"answer": None, "solution": r"So \boxed{3}."}, ("3",)),
        ({"golden_answers": None, "reward_model": {"ground_truth": "x"}}, ("x",)),
        ({"output": [{"answer": "x", "provenance": []}, {"provenance": [{"title": "T"}]}]}, ("x",)),
        ({"reward_model": {"ground_truth": "x<|answer_split|>y"}}, ("x", "y")),
    ],
)
def test_answer_representations_are_normalized(write_file, fields, answers):
    assert read_tasks(write_file("q.jsonl", json.dumps({"question": "q", **fields}))) == [Task("0", "q", answers)]


@pytest.mark.parametrize(
    "fields",
    [
        {"question": "q", "prompt": [{"role": "user", "content": "Think first. q"}]},
        {"extra_info": {"question": "q"}, "prompt": [{"role": "user", "content": "Think first. q"}]},
        {"prompt": [{"role": "system", "content": "Think first."}, {"role": "user", "content": "q"}]},
        {"prompt": "q"},
    ],
)
def test_question_column_takes_precedence_over_the_prompt(write_file, fields):
    assert read_tasks(write_file("q.jsonl", json.dumps({**fields, "answer": "a"})))[0].question == "q"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("q.csv", "\ufeffQUESTION;Answer\r\nq, then;a\r\n;\r\n\r\n"),
        ("q.csv", 'Questions\nExported today, by me\n\n Question , Answer ,,\n"q, then", a,,\nQuestion,Answer,,\n'),
        ("q.csv", '\ufeffquestion,answer\n"q, then",a\n\ufeffquestion,answer\n'),
        ("q.json", '{"question": ["q, then"], "answer": ["a"]}'),
        ("q.qa.csv", "q, then\t['a']\n"),
        ("q.jsonl", '{"header": {"dataset": "MRQA"}}\n{"qas": [{"question": "q, then", "answers": ["a"]}]}'),
        ("q.CSV", "sep=|\nquestion|answer\nq, then|a"),
        ("q.json", '{"version": 1, "title": "Quiz", "data": [{"question": "q, then", "answer": "a"}]}'),
        ("q.json", '{"questions": [{"question": "q, then", "answer": "a"}]}'),
        ("q.json", '{"question": "q, then", "answers": [{"text": "a"}]}'),
        ("q.json", '{"data": [{"paragraphs": [{"qas": [{"question": "q, then", "answers": [{"text": "a"}]}]}]}]}'),
        ("q.jsonl", '[\n{"question": "q,\xa0then", "answer": "a"}\n]'),
        ("q.jsonl", '\ufeff\r\n{"question": "q, then", "answer": "a"}\r\n\r\n'),
    ],
)
def test_file_format_variants_are_read(write_file, name, content):
    assert read_tasks(write_file(name, content)) == [Task("0", "q, then", ("a",))]


@pytest.mark.parametrize(
    "table",
    [
        "question,choices,answer\nq,['4' '3' '2' '1'],{}\nq,['w' 'x' 'y' 'z'],{}",
        "question,A,B,C,D,answer\nq,4,3,2,1,{}\nq,w,x,y,z,{}",
    ],
)
@pytest.mark.parametrize("cells", ["10", "3w", "BA"])
def test_answer_encoding_is_inferred_from_the_whole_table(write_file, table, cells):
    assert [task.answers for task in read_tasks(write_file("q.csv", table.format(*cells)))] == [("B", "3"), ("A", "w")]


def test_row_with_an_empty_answer_is_skipped_and_keeps_its_index(write_file, caplog):
    assert read_tasks(write_file("q.csv", "question,answer\nq,\nr,a")) == [Task("1", "r", ("a",))]
    assert "skipped 1 row with an empty answer (first at line 2)" in caplog.text
    assert read_tasks(write_file("q.csv", "question,answer\nq,")) == [Task("0", "q", is_labeled=False)]


def test_quote_in_an_unquoted_tsv_file_joins_no_rows(write_file):
    tasks = read_tasks(write_file("q.tsv", 'question\tanswer\n"Help, by whom?\ta\nHalf of 4"\tb\n"Open\tc\nq\td\n'))
    assert [task.question for task in tasks] == ['"Help, by whom?', 'Half of 4"', '"Open', "q"]


@pytest.mark.parametrize("orient", ["columns", "index", "split", "records", "table"])
def test_every_orientation_of_pandas_is_read(write_file, orient):
    frame = pandas.DataFrame({"question": ["q", "r"], "answer": ["a", "b"]})
    assert read_tasks(write_file("q.json", frame.to_json(orient=orient))) == [
        Task("0", "q", ("a",)),
        Task("1", "r", ("b",)),
    ]


def test_headerless_csv_of_mmlu_is_read(write_file):
    tasks = read_tasks(write_file("law_test.csv", '"Two\nlines, here",w,x,y,z,D\nWhich?,question,answer,text,None,A\n'))
    assert [(task.question.split("\nA.")[0], task.answers) for task in tasks] == [
        ("Two\nlines, here", ("D", "z")),
        ("Which?", ("A", "question")),
    ]


def test_json_lines_with_the_json_suffix_is_read(write_file):
    assert [task.id for task in read_tasks(write_file("q.json", '{"question": "q", "answer": "a"}\n' * 2))] == [
        "0",
        "1",
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("q.csv", "question,answer,topic,level\nq, then,a\nq,a,t,1", "line 2: 3 cells for 4 columns"),
        ("q.csv", "question,answer,answer\nq,a,b", "two columns are named 'answer'"),
        ("q.csv", "question,answer,ground_truth\nq,a,b", "both 'answer' and 'ground_truth'"),
        ("q.csv", "question,answer\nq,a\nq,1,000", "q.csv: line 3: 3 cells"),
        ("q.csv", 'question,answer\n"q,a\nq,a', "line 2: invalid quoting"),
        ("q.csv", "question,answer\n,a", "line 2: the question is empty"),
        ("q.csv", "question,answers\nq,{'text': array(['a'])}", "an object serialized as a string"),
        ("q.csv", "question,answers\nq,\"{'answer_start': [1], 'text': ['a']}\"", "an object serialized as a string"),
        ("q.csv", "question,answers\nq,[{'text': 'a'}]", "an object serialized as a string"),
        ("q.csv", "question,answer\nq,{'aliases': ['a']}", "an object serialized as a string"),
        ("q.csv", "prompt,answer\n[{'content': 'q'}],a", "the question is an object serialized as a string"),
        ("q.csv", "question,answer\n", "empty"),
        ("q.csv", "question,answer\né,a".encode("cp1252"), "not UTF-8"),
        ("q.json", "", "empty"),
        ("q.json", '{"data": []}', "empty"),
        ("q.json", '{"train": [{"question": 1}], "test": [{"question": 1}]}', r"several lists of rows \(train, test\)"),
        ("q.json", '[\n{"question": "q"},\n}', "line 3: invalid JSON"),
        pytest.param("q.json", b"[" * 10**6, "nested too deeply", id="deep"),
        ("q.jsonl", '{"question": "q", "answer": "a"}\n\n{"question"\n', "q.jsonl: line 3: invalid JSON"),
        ("q.jsonl", '"q"', "line 1: expected an object"),
        ("q.jsonl.gz", "plain", "corrupt gzip"),
        ("q.parquet", "plain text, not Parquet", "corrupt Parquet"),
        ("q.parquet", "version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        ("q.jsonl", '{"problem": "q", "solution": "\\\\boxed{1"}', "line 1: .* never closed"),
        ("q.jsonl", '{"question": "q", "answer": {"value": "<unk>", "aliases": []}}', "line 1: .* withheld"),
        ("q.csv", "question,choices,answer\nq,x|y,B", "line 2: the options .* are not a list"),
        (
            "q.csv",
            "question,A,B,C,D,answer\nq,1,2,3,4,2",
            "set data.answer_format to zero_based .* or text .* or one_based",
        ),
        ("q.csv", "question,A,B,C,D,answer\nq,w,x,y,z,1\nq,w,x,y,z,2", "ambiguous; set data.answer_format"),
        ("q.xlsx", "", "unknown format"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_invalid_file_raises_an_error_that_names_the_cause(write_file, name, content, message):
    with pytest.raises(UserError, match=message):
        read_tasks(write_file(name, content))


def test_missing_file_and_directory_raise_different_errors(tmp_path):
    with pytest.raises(UserError, match="no such file"):
        read_tasks(tmp_path / "q.jsonl")
    with pytest.raises(UserError, match="is a directory"):
        read_tasks(tmp_path)


@pytest.mark.parametrize("suffix", ["json", "jsonl", "csv"])
def test_text_beyond_the_length_limits_raises(write_file, monkeypatch, suffix):
    monkeypatch.setattr(rows, "MAX_LINE_LENGTH", 100)
    monkeypatch.setattr(rows, "MAX_JSON_LENGTH", 100)
    with pytest.raises(UserError, match="limit of 100 characters"):
        read_tasks(write_file(f"q.{suffix}", encode_records([{"question": "q" * 60, "answer": "a" * 60}], suffix)))


def test_predictions_need_no_question_and_may_be_empty(write_file):
    path = write_file("p.csv", "prediction,answers\nOslo,\"['Oslo']\"\n,Bern")
    assert read_predictions(path) == [("Oslo", Task("0", "", ("Oslo",))), ("", Task("1", "", ("Bern",)))]
    with pytest.raises(UserError, match="no prediction column"):
        read_predictions(write_file("p.csv", "question,answers\nq,a"))
    with pytest.raises(UserError, match=r"\(found: prediction, truth\); keep one, named 'answer'"):
        read_predictions(write_file("p.csv", "prediction,truth\np,a"))


def test_predictions_support_task_formats_and_globs(write_file):
    path = write_file("p-0.jsonl", json.dumps({"question": "q", "choices": ["x", "y"], "answer": 1, "prediction": "B"}))
    assert read_predictions(path.with_name("p-*.jsonl")) == [("B", *read_tasks(path))]


def test_importing_the_readers_does_not_load_pyarrow():
    code = "import sys, marl.data.tasks.loader, marl.retrieval.index; assert 'pyarrow' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.skipif(not SHARED_DATA.exists(), reason="needs the public datasets")
@pytest.mark.parametrize(
    ("name", "count", "answer"),
    [
        ("nq/nq-open-oracle.jsonl.gz", 2655, "Wilhelm Conrad Röntgen"),
        ("hotpotqa/dev.jsonl.gz", 300, "Tulsa"),
        ("hotpotqa/train.jsonl.gz", 300, "October 1922"),
        ("hotpotqa/official-layout.json.gz", 100, "a spirit"),
        ("xquad/xquad.en.json.gz", 1190, "308"),
        ("xquad/xquad.zh.json.gz", 1190, "308"),
        ("searchr1/nq_search_test.parquet", 3610, "Wilhelm Conrad Röntgen"),
        ("searchr1/deepresearcher_dev.parquet", 875, "türkiye"),
        ("flashrag/nq_test.jsonl", 17, "Wilhelm Conrad Röntgen"),
        ("gsm8k/test.jsonl.gz", 1319, "18"),
    ],
)
def test_public_datasets_load(name, count, answer):
    tasks = read_tasks(SHARED_DATA / name)
    assert (len(tasks), tasks[0].answers[0]) == (count, answer)
    assert all(task.answers and "<think>" not in task.question for task in tasks)
