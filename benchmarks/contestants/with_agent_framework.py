"""Microsoft Agent Framework."""

from agent_framework import Agent, tool
from agent_framework.openai import OpenAIChatCompletionClient
from job import MODEL, ROLES, Finding, in_a_row, lookup, openai_client


async def build(url, store, transport):
    limits = {"function_invocation_configuration": {"max_iterations": 1000}}
    settings = {
        "client": OpenAIChatCompletionClient(model=MODEL, async_client=openai_client(url, transport), **limits),
        "default_options": {"response_format": Finding},
    }
    agents = {
        role: Agent(name=role, instructions=text, tools=[tool(lookup)] if role == "researcher" else None, **settings)
        for role, text in ROLES.items()
    }

    async def ask(role, prompt):
        return (await agents[role].run(prompt)).value

    return in_a_row(ask)
