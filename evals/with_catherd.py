"""catherd. Its rules of grounding say again what the checks say, and no more."""

from tasks import CANNOT

from catherd import Agent, Contract, Team, tool

BY_ID = {"type": "object", "properties": {"id": {"type": "string"}}, "required": ["id"]}


def given(field):
    return {"one_of": f"calls.filter(c, c.ok && '{field}' in c.result).map(c, c.result.{field})"}


def rules(task, family):
    if family == "extracting":
        return {"output.quote": {"quote": "input.text"}}
    if family == "delegating":
        return {f"output.{name}": {"one_of": f"[results.delegate_find_{name}.output.{name}]"} for name in task.output.model_fields}  # fmt: skip
    amount = {f"{task.action.__name__}.amount": given("amount")} if task.action else {}
    return amount | {f"output.{name}": given(name) for name in task.output.model_fields if task.tools}


async def solve(task, family, url, *, grounding=True, repairs=2):
    def contract(name, objective, work, rules, **more):
        how = {"checks": [lambda output: work.check(output) or True], "grounding": rules if grounding else {}}
        return Contract(name, objective=objective, output=work.output, limits={"repairs": repairs}, **how, **more)

    tools = [tool(each, effect="read") for each in task.tools]
    tools += [tool(task.action, approval=True)] if task.action else []
    helpers = [s.name for s in task.specialists]
    agents = [Agent("lead", instructions=task.instructions, handles=["job"], tools=tools, delegates=helpers)]
    contracts = [contract("job", task.question, task, rules(task, family))]
    for s in task.specialists:
        agents.append(Agent(s.name, instructions=s.instructions, handles=[s.name], tools=[tool(s.tool, effect="read")]))
        found = {f"output.{name}": given(name) for name in s.output.model_fields}
        contracts.append(contract(s.name, s.objective, s, found, input=BY_ID))
    model = {"provider": "llama-server", "base_url": url, "temperature": 0, "max_tokens": 256}
    async with Team(agents, contracts, models={"default": model}) as team:
        result = await team.run("job", {} if task.text is None else {"text": task.text})
        while result.reviews:
            result = await team.approve(result.reviews[0].id)
    if result.error:
        return CANNOT if result.error.code in ("declined", "missing_information") else None
    return result.output.model_dump()
