"""Text embeddings in the style of E5: a `query:` or `passage:` prefix, mean pooling and L2 normalization."""

import threading
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from transformers import AutoModel, AutoTokenizer
from transformers.utils import logging

from marl.errors import UserError
from marl.models.hub import limit_hub_timeouts
from marl.records import FloatArray

MAX_TOKENS = 512
MAX_BATCH_TOKENS = {"cpu": 2048, "cuda": 65536}


class TextEncoder:
    """Embed texts with a transformer encoder.

    Args:
        model_name: A local directory, or the Hugging Face name of an E5 model.
        use_gpu: Whether to run on a GPU if one is available.
    """

    def __init__(self, model_name: str, use_gpu: bool = False) -> None:
        model_directory = Path(model_name).expanduser()
        if not model_directory.is_dir() and "e5" not in model_name.lower():
            raise UserError(
                f"search.encoder={model_name} is not supported. Set it to a directory or to the name of an e5 model."
            )
        self._device = "cuda" if use_gpu and torch.cuda.is_available() else "cpu"
        source = model_directory if model_directory.is_dir() else model_name
        dtype = torch.float16 if self._device == "cuda" else torch.float32
        logging.disable_progress_bar()
        limit_hub_timeouts()
        try:
            self._tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
            model = AutoModel.from_pretrained(source, dtype=dtype, use_safetensors=True, trust_remote_code=False)
        except (OSError, ValueError) as error:
            raise UserError(f"search.encoder: cannot load {model_name}: {str(error).splitlines()[0]}") from None
        self._model = model.to(self._device).eval()
        self._tokenizer_lock = threading.Lock()  # Truncation mutates the tokenizer's state.
        self.dimension: int = model.config.hidden_size

    def encode(self, texts: list[str], text_type: Literal["query", "passage"]) -> FloatArray:
        """Return unit vectors of shape (len(texts), dimension). Texts are batched by length to minimize padding."""
        with self._tokenizer_lock:
            prefixed_texts = [f"{text_type}: {text}" for text in texts]
            token_ids = self._tokenizer(prefixed_texts, truncation=True, max_length=MAX_TOKENS)["input_ids"]
        remaining_indices = sorted(range(len(texts)), key=lambda index: -len(token_ids[index]))
        vectors = np.empty((len(texts), self.dimension), np.float32)
        while remaining_indices:
            batch_size = max(1, MAX_BATCH_TOKENS[self._device] // len(token_ids[remaining_indices[0]]))
            batch_indices = remaining_indices[:batch_size]
            del remaining_indices[:batch_size]
            vectors[batch_indices] = self._embed_batch([token_ids[index] for index in batch_indices])
        return vectors

    @torch.inference_mode()
    def _embed_batch(self, token_ids: list[list[int]]) -> FloatArray:
        """Return the normalized mean of each sequence's hidden states, with shape (len(token_ids), dimension)."""
        inputs = self._tokenizer.pad({"input_ids": token_ids}, return_tensors="pt").to(self._device)
        hidden_states = self._model(**inputs).last_hidden_state.float()
        pooled = (hidden_states * inputs["attention_mask"][..., None]).sum(1)
        return torch.nn.functional.normalize(pooled).cpu().numpy()
