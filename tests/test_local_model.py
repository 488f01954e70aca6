"""The embedded model, for real. The smallest SmolLM2 is downloaded and converted once."""

import os
import subprocess
import sys
from typing import Literal

import pytest
from huggingface_hub import snapshot_download
from pydantic import BaseModel, Field
from support import until

from catherd import Agent, Contract, UsageError, tool

pytestmark = pytest.mark.real_model
SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Parcel(BaseModel):
    status: str
    mood: Literal["happy", "sad"]
    note: str = Field(max_length=30)
    tags: list[int] = Field(max_length=2)


async def test_a_real_model_is_held_to_the_contract():
    @tool(effect="read")
    def track(order: str) -> dict:
        """Track an order."""
        return {"A1": {"status": "shipped"}}[order]

    grounding = {"track.order": {"one_of": "[input.order]"}, "output.status": {"copy": "results.track.status"}}
    contract = Contract("where", objective="Track the order.", output=Parcel, must_call=["track"], grounding=grounding)
    result = await Agent("clerk", model=f"local:{SMALL}", tools=[track]).run(contract, {"order": "A1"})
    assert (result.error, result.output.status, result.usage.cost) == (None, "shipped", 0)
    assert result.usage.input_tokens > 100


async def test_the_converted_weights_still_know_things():
    contract = Contract("capital", objective="What is the capital of France?", output=Literal["Rome", "Paris", "Oslo"])
    assert (await Agent("a", model=f"local:{SMALL}").run(contract)).output == "Paris"


def test_an_interrupted_conversion_is_not_taken_for_a_finished_one(tmp_path):
    weights = snapshot_download(SMALL, allow_patterns=["*.safetensors", "config.json", "tokenizer*.json"])
    code = f"from pathlib import Path; from catherd.models.weights import fetch; print(fetch(Path({weights!r})))"
    options = {"args": [sys.executable, "-c", code], "env": os.environ | {"XDG_CACHE_HOME": str(tmp_path)}}
    with subprocess.Popen(**options, stderr=subprocess.DEVNULL) as first:
        until(lambda: list(tmp_path.glob("catherd/models/*.partial")), seconds=120)
        first.kill()
    assert not list(tmp_path.glob("catherd/models/*.gguf"))
    assert os.path.getsize(subprocess.run(**options, check=True, capture_output=True, text=True).stdout.strip()) > 100e6


@pytest.mark.parametrize("name", ["missing.gguf", "./models/missing", "justaname"])
async def test_a_mistyped_path_is_not_looked_for_on_the_hub(name):
    with pytest.raises(UsageError, match="no file or folder"):
        await Agent("a", model=f"local:{name}").run(Contract("job", objective="Work."))


async def test_a_file_that_is_not_a_model_is_a_clear_failure(write):
    write({"bad.gguf": b"not a model"})
    assert (
        "cannot load"
        in (await Agent("a", model="local:bad.gguf").run(Contract("job", objective="Work."))).error.message
    )
