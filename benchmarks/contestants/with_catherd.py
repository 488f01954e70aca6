"""On its defaults, so the journal, the gate and the checks are on. The three agents are a real workflow."""

from job import KEY, MODEL, ROLES, Finding, lookup

from catherd import Agent, Contract, Step, Team, Workflow, tool

PROMPT = {"type": "object", "properties": {"prompt": {"type": "string"}}, "required": ["prompt"]}


def team(url, store, tools=None, calls=1000):
    tools = tools or [tool(lookup, effect="read")]
    agents = [
        Agent(role, instructions=text, handles=[f"as_{role}"], tools=tools * (role == "researcher"))
        for role, text in ROLES.items()
    ]
    contracts = [
        Contract("as_researcher", objective="Find it.", input=PROMPT, output=Finding, limits={"model_calls": calls}),
        Contract("as_analyst", objective="Check it.", input=Finding, output=Finding),
        Contract("as_writer", objective="Report it.", input=Finding, output=Finding),
        Contract("report", objective="Report the figure.", input=PROMPT, output=Finding),
    ]
    steps = {
        "find": Step("as_researcher", input="${{ input }}"),
        "check": Step("as_analyst", input="${{ steps.find.output }}"),
        "write": Step("as_writer", input="${{ steps.check.output }}"),
    }
    model = {"provider": "openai-compatible", "base_url": url, "name": MODEL, "api_key": KEY}
    return Team(
        agents, contracts, [Workflow("three", steps=steps, handles=["report"])], models={"default": model}, store=store
    )


async def build(url, store, transport):
    desk = await team(url, store).__aenter__()

    async def alone(prompt):
        return (await desk.run("as_researcher", {"prompt": prompt})).output

    async def together(prompt):
        return (await desk.run("report", {"prompt": prompt})).output

    return alone, together
