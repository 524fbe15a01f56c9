"""Reading of passages from tables, archives and document directories."""

import json
import random
import tarfile

import pytest

import marl
from marl.data.chunking import split_into_chunks
from marl.data.corpus import Corpus
from marl.errors import UserError
from marl.records import Passage
from tests.mock_server import make_pdf


def read_passages(path):
    return Corpus(path).iter_passages()


def write_corpus(directory, *records):
    (directory / "c.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return directory / "c.jsonl"


@pytest.mark.parametrize(
    "record",
    [
        {"_id": 1, "Title": "T", "Text": "One. Two."},
        {"id": "1", "contents": '"T"\nOne. Two.'},
        {"id": "1", "contents": "T\nOne. Two."},
        {"id": "1", "title": "T", "contents": "T\nOne. Two."},
        {"title": "T", "sentences": ["One.", " Two."]},
        {"question": "q", "ctxs": [{"title": "T", "text": "One. Two."}]},
        {"question": "q", "context": [["T", ["One.", " Two."]]]},
        {"question": "q", "context": {"title": ["T"], "sentences": [["One.", " Two."]]}},
        {"question": "q", "context": '[["T", ["One.", " Two."]]]'},
        {"_id": "d1", "title": "T", "text": "One. Two.", "metadata": {}},
        {"question": "q", "title": "T", "context": "One. Two."},
        {"question": "q", "paragraphs": [{"title": "T", "paragraph_text": "One. Two."}]},
        {"title": "T", "paragraphs": [{"context": "One. Two.", "qas": []}]},
    ],
)
def test_each_row_format_yields_its_passage_once(tmp_path, record):
    assert [(passage.title, passage.text) for passage in read_passages(write_corpus(tmp_path, record, record))] == [
        ("T", "One. Two.")
    ]


def test_table_ids_are_preserved(tmp_path):
    (tmp_path / "c.tsv").write_text('id\ttext\ttitle\n7\t"a ""b"""\tT\n')
    assert list(read_passages(tmp_path / "c.tsv")) == [Passage("7", "T", 'a "b"')]


def test_sentence_list_is_joined_into_one_passage(tmp_path):
    path = write_corpus(tmp_path, {"id": "12", "title": "T", "text": ["One.", " Two."]})
    assert list(read_passages(path)) == [Passage("12", "T", "One. Two.")]


def test_unmatched_quote_in_ms_marco_does_not_merge_passages(tmp_path):
    texts = ["First.", '"Never closed', "Plain.", 'It is 12"', '"Open again', 'He said "no" twice.']
    (tmp_path / "c.tsv").write_text("".join(f"{index}\t{text}\n" for index, text in enumerate(texts)))
    assert [passage.text for passage in read_passages(tmp_path / "c.tsv")] == texts


def test_ids_are_unique_when_the_file_repeats_or_omits_them(tmp_path):
    rng = random.Random(0)
    records = [{"id": rng.choice([None, 1, "1", 2]), "text": f"p{rng.randrange(60)}"} for _ in range(200)]
    passages = list(read_passages(write_corpus(tmp_path, *records)))
    assert len({passage.id for passage in passages}) == len(passages) == len({record["text"] for record in records})


def test_generated_ids_do_not_depend_on_row_order(tmp_path):
    records = [{"text": f"p{index}"} for index in range(5)]
    assert set(read_passages(write_corpus(tmp_path, *records))) == set(
        read_passages(write_corpus(tmp_path, *records[::-1]))
    )


def test_passages_are_streamed(tmp_path):
    passages = read_passages(write_corpus(tmp_path, {"text": "p"}, {"name": "n"}))
    assert next(passages).text == "p"
    with pytest.raises(UserError, match=r"line 2: no text column \(found: name\)"):
        next(passages)


def test_corpus_of_blank_passages_raises(tmp_path):
    with pytest.raises(UserError, match="no passages"):
        list(read_passages(write_corpus(tmp_path, {"text": " "})))


def test_tar_archive_with_another_suffix_is_read_if_it_contains_one_table(tmp_path):
    def read_archive(*names):
        with tarfile.open(tmp_path / "wiki-18.jsonl.gz", "w:gz") as tar:
            for name in names:
                tar.add(
                    write_corpus(tmp_path, *({"id": index, "contents": f'"T"\np{index}'} for index in range(999))), name
                )
        return list(read_passages(tmp_path / "wiki-18.jsonl.gz"))

    assert read_archive("README", "a/._wiki.jsonl", "a/wiki.jsonl") == [
        Passage(str(index), "T", f"p{index}") for index in range(999)
    ]
    with pytest.raises(UserError, match=r"both 'a\.jsonl' and 'b\.jsonl'"):
        read_archive("a.jsonl", "b.jsonl")
    with pytest.raises(UserError, match="contains no file"):
        read_archive("README")


def test_tsv_without_header_or_quoting_is_read(tmp_path):
    (tmp_path / "collection.tsv").write_text('0\tA text.\n1\t"Hi," she said.\n2\tMore.\n')
    actual = [(passage.id, passage.text) for passage in read_passages(tmp_path / "collection.tsv")]
    assert actual == [("0", "A text."), ("1", '"Hi," she said.'), ("2", "More.")]


def test_column_settings_select_the_text_and_title(tmp_path):
    path = write_corpus(tmp_path, {"id": 1, "text": "short", "body": "long", "meta": {"Name": "T"}})
    with pytest.raises(UserError, match=r"found: id, text, body, meta\); choose one with search.text_column"):
        list(read_passages(path))
    assert list(Corpus(path, "body", "meta.name").iter_passages()) == [Passage("1", "T", "long")]


def test_keep_all_rows_keeps_duplicate_and_empty_passages(tmp_path):
    path = write_corpus(tmp_path, {"text": "p"}, {"text": ""}, {"text": "p"})
    assert [passage.text for passage in Corpus(path, keep_all_rows=True).iter_passages()] == ["p", "", "p"]


def test_document_directory_is_split_into_passages(tmp_path):
    files = {
        "a/notes.md": "\ufeff# Fjords\r\n\r\nOslo lies on one.".encode(),
        "b.TXT": b"One two three. " * 50,
        "c.html": b"<html><head><title>Bern</title><script>x()</script></head><body><p>Bears.</p></body></html>",
        "d.pdf": make_pdf("Rome is old."),
        "e.md": b"# Old\rLine ends.",
        "package.json": b"{}",
        ".git/e.txt": b"hidden",
    }
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    assert [(passage.id, passage.title, passage.text) for passage in read_passages(tmp_path)] == [
        ("a/notes.md#1", "Fjords", "Oslo lies on one."),
        ("b.TXT#1", "b", ("One two three. " * 33).strip()),
        ("b.TXT#2", "b", ("One two three. " * 17).strip()),
        ("c.html#1", "Bern", "Bears."),
        ("d.pdf#1", "d", "Rome is old."),
        ("e.md#1", "Old", "Line ends."),
    ]
    assert [passage.id for passage in read_passages(tmp_path / "**/*.md")] == ["a/notes.md#1", "e.md#1"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.pdf", b"%PDF-1.4 cut short", r"a\.pdf: cannot read the PDF"),
        ("a.txt", "é".encode("cp1252"), r"a\.txt: not UTF-8"),
        ("a.docx", b"", "no file that ends in"),
        ("corpus.jsonl", b"", r"contains tables and no documents; specify one table, such as .*corpus\.jsonl"),
    ],
)
def test_unreadable_document_directory_raises(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        list(read_passages(tmp_path))


def test_html_document_keeps_all_of_its_text(tmp_path):
    article = "The harbor opens at dawn, and the ferries leave every hour. " * 5
    (tmp_path / "a.html").write_text(
        f"<title>Port</title><style>p {{}}</style><nav>Menu</nav><article><p>{article}</p></article>"
        "<aside>Zoë's <b>n</b>ote</aside><section id=comments><table><tr><td>x<td>y</table><pre>a\n  b</pre></section>"
    )
    (passage,) = read_passages(tmp_path)
    assert passage.text == f"Menu\n\n{article.strip()}\n\nZoë's note\n\nx  y\n\na\n  b"
    (main_passage,) = Corpus(tmp_path, keep_all_html_text=False).iter_passages()
    assert "harbor" in main_passage.text and "note" not in main_passage.text


def test_indexing_a_directory_names_the_skipped_files(tmp_path, caplog):
    for name in ("a.md", "b.docx", "c.csv"):
        (tmp_path / name).write_text("text")
    assert marl.index(tmp_path, quiet=True).passages == 1
    assert "skipped 2 of 3 files" in caplog.text and "'b.docx', 'c.csv'" in caplog.text


def test_chunking_preserves_text_and_limits_chunk_length():
    rng = random.Random(0)
    for _ in range(50):
        text = "".join(rng.choices(["word ", "end. ", "\n\n", "\n", "长江", "。", "x" * 99], k=rng.randrange(900)))
        chunks = list(split_into_chunks(text))
        assert "".join("".join(chunks).split()) == "".join(text.split())
        assert all(0 < len(chunk.split()) <= 100 and chunk.count("长") <= 100 for chunk in chunks)
    assert [len(chunk.split()) for chunk in split_into_chunks("a " * 59 + "a.\n\n" + "b b. " * 30)] == [60, 60]
