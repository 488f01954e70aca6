"""The OpenAI Agents SDK."""

import agents as sdk
from job import MODEL, ROLES, Finding, in_a_row, lookup, openai_client


async def build(url, store, transport):
    sdk.set_tracing_disabled(True)
    settings = {"model": sdk.OpenAIChatCompletionsModel(MODEL, openai_client(url, transport)), "output_type": Finding}
    agents = {
        role: sdk.Agent(
            name=role, instructions=text, tools=[sdk.function_tool(lookup)] * (role == "researcher"), **settings
        )
        for role, text in ROLES.items()
    }

    async def ask(role, prompt):
        return (await sdk.Runner.run(agents[role], prompt, max_turns=1000)).final_output

    return in_a_row(ask)
