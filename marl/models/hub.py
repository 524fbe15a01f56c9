"""Locates a model on disk or on the Hugging Face Hub, and validates its files before any weights are loaded."""

import contextlib
import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from marl.errors import UserError

ALLOW_PATTERNS = ["*.json", "*.safetensors", "*.jinja", "*.txt", "*.model"]
IGNORE_PATTERNS = ["*/*", "consolidated*"]
"""These match additional copies of the weights in other formats."""
TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
WEIGHT_INDEX_FILE = "model.safetensors.index.json"
MAX_HUB_TIMEOUT_SECONDS = 24 * 3600


@dataclass(frozen=True)
class ModelFiles:
    """The location and limits of a validated model."""

    name: str
    """The Hub id or the path, as configured."""
    directory: str
    """The model's directory on the node that resolved `name`."""
    max_context: int | None
    quantization: str | None = None
    """The method with which the checkpoint is quantized, such as `mxfp4`."""

    def ensure_local_directory(self) -> str:
        """Return the model's directory on this node, and download the model first if this node lacks it."""
        return self.directory if Path(self.directory).is_dir() else download_model(self.name)


def find_model(name: str) -> ModelFiles:
    """Resolve `name`, a directory or a Hub id. Raise UserError unless it is a complete causal language model."""
    directory = Path(name if Path(name).is_dir() else download_model(name)).resolve()
    if (directory / "shards").is_dir() and (directory / "state.json").is_file():
        raise UserError(f"The model {name} is a checkpoint. Convert it with `marl export`, and use the export here.")
    if not any(directory.glob("config.json")):
        raise UserError(f"The model {name} has no config.json. Use a model saved by transformers' save_pretrained().")
    if not any(directory.glob("*.safetensors")):
        raise UserError(f"The model {name} has no *.safetensors files. Convert its weights to safetensors.")
    if not any((directory / file_name).exists() for file_name in TOKENIZER_FILES):
        raise UserError(f"The model {name} has no tokenizer. It needs one of {', '.join(TOKENIZER_FILES)}.")

    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig

    try:
        config = AutoConfig.from_pretrained(directory, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise UserError(f"transformers cannot load the config of model {name}: {str(error).splitlines()[0]}") from None
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING or config.is_encoder_decoder:
        raise UserError(f"The model {name} has model_type={config.model_type}, which is not a causal language model.")
    if missing_files := [path.name for path in list_weight_files(directory) if not path.is_file()]:
        raise UserError(
            f"The model {name} is incomplete: {WEIGHT_INDEX_FILE} lists {missing_files[0]}, which is missing."
        )
    quantization = (getattr(config, "quantization_config", None) or {}).get("quant_method")
    return ModelFiles(name, str(directory), _get_max_context(config.get_text_config()), quantization)


def find_local_copy(name: str) -> Path | None:
    """Return the directory `name`, or the cached snapshot of the Hub id `name`, or None. This downloads nothing."""
    if Path(name).expanduser().is_dir():
        return Path(name).expanduser().resolve()
    from huggingface_hub import try_to_load_from_cache
    from huggingface_hub.errors import HFValidationError

    with contextlib.suppress(HFValidationError):
        if isinstance(config_path := try_to_load_from_cache(name, "config.json"), str):
            return Path(config_path).parent
    return None


def list_weight_files(directory: Path) -> list[Path]:
    """Return the safetensors files that transformers loads from `directory`."""
    single_file = directory / "model.safetensors"
    index_path = directory / WEIGHT_INDEX_FILE
    if single_file.exists():
        return [single_file]
    if not index_path.exists():
        return sorted(directory.glob("*.safetensors"))
    return [directory / name for name in sorted(set(json.loads(index_path.read_bytes())["weight_map"].values()))]


def load_tokenizer(model_directory: str) -> Any:
    """Return the transformers tokenizer of the model in `model_directory`."""
    from transformers import AutoTokenizer

    # vLLM installs mistral_common. With that present, Mistral models would default to a different tokenizer class.
    return AutoTokenizer.from_pretrained(model_directory, mistral_format=False)


def has_same_vocabulary(first: ModelFiles, second: ModelFiles) -> bool:
    """Return whether the two models' tokenizers map the same tokens to the same ids."""
    if first.directory == second.directory:
        return True
    return bool(load_tokenizer(first.directory).get_vocab() == load_tokenizer(second.directory).get_vocab())


def copy_config_and_tokenizer(model_directory: Path, output_directory: Path) -> None:
    """Copy a model's config, tokenizer and chat template, but not its weights, to `output_directory`."""
    output_directory.mkdir(parents=True, exist_ok=True)
    for path in model_directory.iterdir():
        if any(map(path.match, ALLOW_PATTERNS)) and not path.name.endswith((".safetensors", ".index.json")):
            shutil.copyfile(path, output_directory / path.name)


def limit_hub_timeouts() -> None:
    """Cap HF_HUB_ETAG_TIMEOUT and HF_HUB_DOWNLOAD_TIMEOUT for this process. Call it before any download from the Hub.

    A huge value is the only way to disable them. The Hub's HTTP client passes it to `epoll` or `poll`, whose timeout
    is a 32-bit count of milliseconds, so more than 24.8 days raises OverflowError.
    """
    from huggingface_hub import constants

    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, MAX_HUB_TIMEOUT_SECONDS)
    constants.HF_HUB_DOWNLOAD_TIMEOUT = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, MAX_HUB_TIMEOUT_SECONDS)


def create_progress_bar_class() -> Any:
    """Return a `tqdm_class` for Hub downloads. It shows only on a terminal and after 1 s, so not for cached files."""
    from huggingface_hub.utils.tqdm import tqdm

    class DelayedProgressBar(tqdm):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs | {"disable": None, "delay": 1})

    return DelayedProgressBar


def _get_max_context(config: Any) -> int | None:
    """Return the longest sequence that the model supports, in tokens, or None if its config does not say."""
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        # Beyond this length, LongRoPE's position encoding depends on the longest sequence in the batch.
        return rope["original_max_position_embeddings"]
    return getattr(config, "max_position_embeddings", None)


def download_model(name: str) -> str:
    """Download the Hub repository `name` into the Hub cache, and return its directory."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import HFValidationError

    limit_hub_timeouts()
    try:
        directory = snapshot_download(
            name, allow_patterns=ALLOW_PATTERNS, ignore_patterns=IGNORE_PATTERNS, tqdm_class=create_progress_bar_class()
        )
    except HFValidationError:
        raise UserError(
            f"Unknown model {name}: it is neither a directory nor a valid Hugging Face Hub id. "
            "If the directory has moved, pass its new path as an override, such as model=NEW_PATH."
        ) from None
    except OSError as error:
        raise UserError(
            f"Unknown model {name}: it is not a directory, and the download from the Hugging Face Hub failed "
            f"({type(error).__name__}). Check the name, and log in if the model is gated."
        ) from None
    return str(directory)
