"""Converts a Llama-architecture model from safetensors to GGUF, with numpy alone."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from tqdm import tqdm

_TYPES = {"BF16": np.uint16, "F16": np.float16, "F32": np.float32}
_Q4, _Q8 = gguf.GGMLQuantizationType.Q4_0, gguf.GGMLQuantizationType.Q8_0
SMALL = 1_000_000_000  # below this many weights, four bits cost too much quality


def convert(folder: Path, target: Path) -> None:
    config = _json(folder / "config.json")
    if config.get("model_type") != "llama" or config.get("rope_scaling"):
        raise ValueError("only the Llama architecture, without RoPE scaling, can be converted; use a GGUF file")
    layers, heads = config["num_hidden_layers"], config["num_attention_heads"]
    shared_heads = config.get("num_key_value_heads", heads)
    writer = gguf.GGUFWriter(target, "llama")
    writer.add_block_count(layers)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(shared_heads)
    writer.add_rope_freq_base(config.get("rope_theta", 10000.0))
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    _add_tokenizer(writer, folder, config)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    tensors = [(name, data) for name, data in _tensors(folder) if not name.endswith("inv_freq")]
    is_small = sum(data.size for _, data in tensors) < SMALL
    for name, data in tqdm(tensors, desc="Converting the model", unit="tensor", leave=False, mininterval=1):
        values = (data.astype(np.uint32) << 16).view(np.float32) if data.dtype == np.uint16 else data.astype(np.float32)
        if ".q_proj." in name or ".k_proj." in name:
            # llama.cpp rotates neighbouring pairs, where Transformers rotates the two halves of a head.
            count = heads if ".q_proj." in name else shared_heads
            values = values.reshape(count, 2, -1, *values.shape[1:]).swapaxes(1, 2).reshape(values.shape)
        if (renamed := names.get_name(name, try_suffixes=(".weight", ".bias"))) is None:
            raise ValueError(f"its tensor {name} is not part of the Llama architecture")
        if values.ndim == 1 or values.shape[-1] % 32:
            writer.add_tensor(renamed, values)
        else:
            kind = _Q8 if is_small or ".layers." not in name else _Q4
            writer.add_tensor(renamed, gguf.quantize(values, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_tokenizer(writer: gguf.GGUFWriter, folder: Path, config: dict[str, Any]) -> None:
    tokenizer, settings = _json(folder / "tokenizer.json"), _json(folder / "tokenizer_config.json")
    splitter = tokenizer.get("pre_tokenizer") or {}
    stages = tuple(stage.get("type") for stage in splitter.get("pretokenizers", [splitter]))
    known: dict[tuple[str, ...], str] = {("Digits", "ByteLevel"): "smollm", ("ByteLevel",): "gpt-2"}
    if stages not in known:
        raise ValueError("its tokenizer is of a kind that cannot be converted; use a GGUF file")
    tokens = [f"[unused{index}]" for index in range(config["vocab_size"])]
    kinds = [gguf.TokenType.UNUSED] * len(tokens)
    for text, index in tokenizer["model"]["vocab"].items():
        tokens[index], kinds[index] = text, gguf.TokenType.NORMAL
    for added in tokenizer["added_tokens"]:
        kind = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
        tokens[added["id"]], kinds[added["id"]] = added["content"], kind
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(known[stages])
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer, quiet=True)
    if "add_bos_token" not in settings and not tokenizer.get("post_processor"):
        writer.add_add_bos_token(False)


def _tensors(folder: Path) -> Iterator[tuple[str, Any]]:
    """A safetensors file is the length of a JSON header, the header, and then the raw arrays."""
    for path in sorted(folder.glob("*.safetensors")):
        raw = np.memmap(path, np.uint8, "r")
        start = 8 + int(raw[:8].view("<u8")[0])
        for name, entry in json.loads(raw[8:start].tobytes()).items():
            if name != "__metadata__":
                begin, end = entry["data_offsets"]
                yield name, raw[start + begin : start + end].view(_TYPES[entry["dtype"]]).reshape(entry["shape"])


def _json(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_bytes()))
