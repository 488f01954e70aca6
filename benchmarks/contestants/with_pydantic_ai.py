"""Durable, it runs as DBOS workflows, and the tool is a DBOS step."""

from job import MODEL, ROLES, Finding, in_a_row, lookup, openai_client
from pydantic_ai import Agent, UsageLimits
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider


async def build(url, store, transport):
    model = OpenAIChatModel(MODEL, provider=OpenAIProvider(openai_client=openai_client(url, transport)))
    if store:
        from dbos import DBOS
        from pydantic_ai.durable_exec.dbos import DBOSDurability

        DBOS(config={"name": "bench", "system_database_url": f"sqlite:///{store}", "log_level": "ERROR"})
    tools = [DBOS.step()(lookup) if store else lookup]
    agents = {
        role: Agent(
            model,
            name=role,
            instructions=text,
            tools=tools * (role == "researcher"),
            output_type=Finding,
            capabilities=[DBOSDurability()] if store else [],
        )
        for role, text in ROLES.items()
    }

    async def ask(role, prompt):
        return (await agents[role].run(prompt, usage_limits=UsageLimits(request_limit=1000))).output

    ways = in_a_row(ask)
    if store:
        ways = [DBOS.workflow()(way) for way in ways]
        DBOS.launch()
    return ways
