"""Sentence embeddings, made on this machine by MiniLM. Its weights are downloaded once."""

import importlib.util
import os
import threading
from functools import cache
from typing import TYPE_CHECKING, Any

from catherd.models.base import ModelError
from catherd.models.weights import hub_file
from catherd.spec.errors import UsageError, describe
from catherd.spec.threads import in_thread

if TYPE_CHECKING:
    from numpy.typing import NDArray

MODEL = "Xenova/all-MiniLM-L6-v2"
MAX_TOKENS = 256  # what it was trained to read
_loading = threading.Lock()


def require() -> None:
    if not all(map(importlib.util.find_spec, ("onnxruntime", "tokenizers", "huggingface_hub"))):
        raise UsageError("embeddings need the `semantic` extra (pip install '.[semantic]' in catherd's folder)")


async def embed(text: str) -> NDArray[Any] | None:
    """A vector of length 1, or None for a text too long to be read whole. Raises ModelError."""
    return await in_thread(lambda: _embed(text)) if len(text) < 20 * MAX_TOKENS else None


def _embed(text: str) -> NDArray[Any] | None:
    with _loading:
        tokenizer, session = _load()
    import numpy as np

    if len(ids := tokenizer.encode(text, padding=None, truncation=None).ids) > MAX_TOKENS:
        return None
    row = np.array([ids], dtype=np.int64)
    given = {"input_ids": row, "attention_mask": np.ones_like(row), "token_type_ids": np.zeros_like(row)}
    vector = session.run(None, given)[0][0].mean(axis=0)
    return vector / np.linalg.norm(vector)  # type: ignore[no-any-return]


@cache
def _load() -> tuple[Any, Any]:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        require()
        import onnxruntime
        from tokenizers import Tokenizer

        onnxruntime.disable_telemetry_events()
        tokenizer = Tokenizer.from_file(str(hub_file(MODEL, "tokenizer.json"))).compile()
        weights = str(hub_file(MODEL, "onnx/model.onnx"))
        session = onnxruntime.InferenceSession(weights, providers=["CPUExecutionProvider"])
    except Exception as error:
        raise ModelError(f"cannot load {MODEL}: {describe(error)}") from None
    return tokenizer, session
