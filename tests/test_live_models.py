"""A real llama.cpp server and a real Ollama, with the smallest SmolLM2."""

import pytest
import servers

from catherd import Agent, Contract, tool
from catherd.models.weights import fetch
from catherd.stream import Text

pytestmark = pytest.mark.real_model
CHATML = "{{ range .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}<|im_end|>\n{{ end }}<|im_start|>assistant\n"
# Ollama finds out from the template whether a model takes tools, and how its calls begin.
WITH_TOOLS = (
    "{{ if .Tools }}<|im_start|>system\n{{ range .Tools }}{{ .Function.Name }} {{ end }}<|im_end|>\n{{ end }}"
    "{{ range .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}{{ if .ToolCalls }}<tool_call>{{ range .ToolCalls }}"
    '{"name": "{{ .Function.Name }}", "arguments": {{ .Function.Arguments }}}{{ end }}</tool_call>{{ end }}'
    "<|im_end|>\n{{ end }}<|im_start|>assistant\n"
)


@pytest.fixture(scope="module")
def weights():
    return fetch("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="module")
def llama(weights):
    with servers.LlamaServer(weights) as server:
        yield {"provider": "llama-server", "base_url": f"http://127.0.0.1:{server.port}", "temperature": 0}


@pytest.fixture(scope="module")
def ollama(weights):
    with servers.Ollama() as server:
        for name, template in (("small", CHATML), ("with-tools", WITH_TOOLS)):
            server.create(name, f'FROM {weights}\nTEMPLATE """{template}"""\n')
        yield {
            "provider": "ollama",
            "base_url": f"127.0.0.1:{server.port}",
            "name": "small",
            "temperature": 0,
            "window": 2048,
        }


@tool(effect="read")
def track(order: str) -> dict:
    """Track an order."""
    return {"A1": {"status": "shipped"}}[order]


@pytest.mark.parametrize("server", ["llama", "ollama"])
async def test_a_task_with_a_tool_is_verified_plain_and_streamed(server, request):
    grounding = {"track.order": {"one_of": "[input.order]"}, "output.status": {"one_of": "[results.track.status]"}}
    output = {"type": "object", "required": ["status"], "properties": {"status": {"type": "string"}}}
    contract = Contract("where", objective="Track the order.", output=output, must_call=["track"], grounding=grounding)
    team = Agent("clerk", tools=[track]).team(contract, models={"default": request.getfixturevalue(server)})
    plain = await team.run("where", {"order": "A1"})
    *events, last = [event async for event in team.stream("where", {"order": "A1"})]
    assert (plain.error, plain.output, last.result.output, plain.usage.cost) == (None, *[{"status": "shipped"}] * 2, 0)
    assert last.result.usage.input_tokens > 100
    assert "shipped" in "".join(e.text for e in events if isinstance(e, Text) and e.tool == "final_answer")


async def test_ollama_takes_our_tools_where_the_template_has_them(ollama):
    model = ollama | {"name": "with-tools", "max_tokens": 200}
    contract = Contract("ask", objective="What is the capital of France?", output=str)
    assert "Paris" in (await Agent("clerk", tools=[track]).team(contract, models={"default": model}).run("ask")).output


async def test_ollama_never_drops_the_start_of_a_long_prompt(ollama):
    team = Agent("clerk").team(Contract("ask", objective="word " * 3000), models={"default": ollama})
    assert "`window` is 2048" in (await team.run("ask")).error.message
