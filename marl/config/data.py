"""Settings for datasets and for search."""

from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import BeforeValidator, Field, PositiveFloat, model_validator

from marl.config.base import BaseConfig
from marl.config.datasets import normalize_sources
from marl.config.metadata import Affects, PathKind, Synonym, Trl, Verl

Sources = Annotated[str | dict[str, str] | None, BeforeValidator(normalize_sources), PathKind.DATA]
AnswerFormat = Literal["text", "solution", "alternatives", "zero_based", "one_based"]

PER_DATASET_SETTINGS = ("question_column", "answer_column", "answer_format", "mapper")


def _wrap_in_list(value: Any) -> Any:
    return [value] if isinstance(value, str | int) else value


class DataConfig(BaseConfig):
    """The datasets. They do not affect the evaluation fingerprint, because predictions are stored by question."""

    train: Annotated[Sources, Affects.RUN, Trl("train_dataset"), Verl("data.train_files"), Synonym("dataset_name")] = (
        None
    )
    """The training dataset: a file, a glob, an `hf://` path, a hub id such as `openai/gsm8k:main/train`, rows in
    memory, or the synthetic `encyclopedia`, `twins` or `stories`. A list or a mapping by name gives several."""
    conversations: Annotated[Sources, Affects.RUN] = None
    """The rows of chat messages that `marl sft` trains on, in any form that `data.train` accepts. `marl sft CONFIG
    data.train=FILE` stores FILE here, so that the run keeps the questions of CONFIG. `marl train` ignores it."""
    weights: Annotated[dict[str, PositiveFloat], Affects.RUN] = {}
    """The sampling weight of each named dataset in `data.train`. By default all questions are sampled equally often."""
    eval: Annotated[Sources, Affects.RUN, Trl("eval_dataset"), Verl("data.val_files")] = None
    """The evaluation dataset, in any form that `data.train` accepts. By default a fixed subset of `data.train` is
    held out."""
    holdout: Annotated[float, Affects.RUN, Synonym("test_split_size")] = Field(default=0.1, gt=0, lt=1)
    """The fraction of `data.train` that is held out for evaluation if `data.eval` is not set."""
    eval_limit: Annotated[
        int | None, Affects.RUN, Verl("data.val_max_samples", "limits all validation files together")
    ] = Field(default=None, ge=0)
    """The maximum number of evaluation questions from each dataset. 0 trains without evaluating."""
    question_column: Annotated[
        str | dict[str, str] | None, Affects.RUN, Verl("data.prompt_key", "names a column of chat messages")
    ] = None
    """The column that holds the question, if it is not detected: one name for all datasets, or a mapping by dataset."""
    answer_column: Annotated[str | dict[str, str] | None, Affects.RUN] = None
    """The column that holds the gold answers, if it is not detected: one name for all datasets, or a mapping by
    dataset."""
    answer_format: Annotated[AnswerFormat | dict[str, AnswerFormat] | None, Affects.RUN] = None
    """How to read the answer column, if the file does not show it: as `text` without parsing, as a `solution` that
    ends in `####` or a box, as a list of `alternatives`, or as the `zero_based` or `one_based` number of an option.
    One value for all datasets, or a mapping by dataset."""
    mapper: Annotated[
        str | dict[str, str] | None, Affects.RUN, Verl("data.custom_cls.name", "names a dataset class")
    ] = None
    """A function, as `file.py:function`, from a raw row to a dict of a task's `question`, `answers`, `messages`,
    `options`, `metadata`, `id` and `source`, or to None to skip the row. It replaces the detection of columns. One
    function for all datasets, or a mapping by dataset."""
    exclude: Annotated[list[str], BeforeValidator(_wrap_in_list), Affects.NEITHER] = []
    """The rows that training and evaluation skip, each by its id or by the key that a crash prints. The other rows keep
    their order, so a run can resume past a row that crashes its workflow or reward."""
    reader_version: Annotated[int, Affects.NEITHER] = Field(default=2, ge=1, le=2)
    """1 reads questions as release 0.1.0 did, without chat prompts or metadata. A run that it stored resumes with 1."""

    def get_dataset_settings(self, dataset_name: str) -> dict[str, Any]:
        """Return the value of each of `PER_DATASET_SETTINGS` for one dataset, whose name is "" if it has none."""
        values = {name: getattr(self, name) for name in PER_DATASET_SETTINGS}
        return {name: value.get(dataset_name) if isinstance(value, dict) else value for name, value in values.items()}

    @model_validator(mode="after")
    def _validate_dataset_names(self) -> Self:
        dataset_names = {name for sources in (self.train, self.eval) if isinstance(sources, dict) for name in sources}
        for setting_name in PER_DATASET_SETTINGS:
            values = getattr(self, setting_name)
            if unknown_names := values.keys() - dataset_names if isinstance(values, dict) else None:
                raise ValueError(
                    f"{setting_name} is set for {min(unknown_names)}, which is not in data.train or data.eval"
                )
        for dataset_name in ("", *dataset_names):
            *column_settings, mapper = self.get_dataset_settings(dataset_name).values()
            if mapper and any(column_settings):
                raise ValueError(
                    "data.mapper replaces data.question_column, answer_column and answer_format; unset them"
                )
        return self


class SearchConfig(BaseConfig):
    corpus: Annotated[str | None, Affects.BOTH, PathKind.DATA] = None
    """The passages that the `search` tool retrieves: a file, a glob, an `hf://` path, a directory of documents,
    `encyclopedia` or `twins`. Setting it enables the tool."""
    url: Annotated[str | None, Affects.PREDICTIONS] = None
    """The URL of a retrieval server with the API of Search-R1's `/retrieve`, to use instead of `search.corpus`."""
    top_k: Annotated[int, Affects.BOTH] = Field(default=5, ge=0, le=1000)
    """The number of passages that one search returns."""
    kind: Annotated[Literal["bm25", "dense", "hybrid"], Affects.BOTH] = "bm25"
    """The retrieval method: `bm25`, `dense` (requires the `dense` extra), or `hybrid` for both."""
    encoder: Annotated[str, Affects.BOTH, PathKind.MODEL] = "intfloat/e5-small-v2"
    """The e5 embedding model for dense retrieval: a name on the Hugging Face Hub, or a directory."""
    faiss: Annotated[str | None, Affects.PREDICTIONS, PathKind.DATA] = None
    """An existing FAISS index, built with `search.encoder`, that has one vector for each row of the corpus."""
    text_column: Annotated[str | None, Affects.BOTH] = None
    """The corpus column that holds the passage text, if it is not detected."""
    title_column: Annotated[str | None, Affects.BOTH] = None
    """The corpus column that holds the passage title, if it is not detected."""
    html_text: Annotated[Literal["all", "main"], Affects.PREDICTIONS] = "all"
    """The text of a directory's HTML files to index: `all`, or for crawled pages only the `main` text, without
    navigation, asides and comments."""

    @model_validator(mode="after")
    def _validate_retriever(self) -> Self:
        if self.corpus and self.url:
            raise ValueError("set search.corpus or search.url, not both; search.corpus=null clears a recipe's corpus")
        if self.url and (urlsplit(self.url).query or "@" in urlsplit(self.url).netloc):
            raise ValueError("search.url is saved with the run, so it cannot hold a password or a query string")
        if self.faiss and self.kind == "bm25":
            raise ValueError("search.faiss needs search.kind=dense or search.kind=hybrid")
        return self
