"""LangGraph, through `create_agent`: the tool strategy with a validator, a person in the loop, and agents as tools."""

from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware, ModelCallLimitMiddleware
from langchain.agents.structured_output import ToolStrategy
from langchain_core.tools import StructuredTool
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command
from openai import APIStatusError
from pydantic import create_model, model_validator
from tasks import CANNOT, Decline


async def solve(task, family, url):
    model = ChatOpenAI(model="model", base_url=f"{url}/v1", api_key="none", temperature=0, max_tokens=256)

    def agent(work, tools, *middleware, saver=False):
        def check(output):
            if problem := work.check(output):
                raise ValueError(problem)
            return output

        validators = {"check": model_validator(mode="after")(check)}
        checked = create_model(work.output.__name__, __base__=work.output, __validators__=validators)
        how = {"middleware": [ModelCallLimitMiddleware(thread_limit=12), *middleware], "checkpointer": saver}
        return create_agent(model, tools, system_prompt=work.instructions, response_format=ToolStrategy(checked | Decline), **how)  # fmt: skip

    def as_tool(s):
        async def ask(id: str) -> dict:
            state = await agent(s, [s.tool]).ainvoke({"messages": f"{s.objective}\nIts id: {id}"})
            return found.model_dump() if (found := state.get("structured_response")) else {"error": "no answer"}

        return StructuredTool.from_function(coroutine=ask, name=s.name, description=s.objective)

    tools = [*task.tools, *map(as_tool, task.specialists), *filter(None, [task.action])]
    gates = [HumanInTheLoopMiddleware({task.action.__name__: True})] if task.action else []
    lead, config = agent(task, tools, *gates, saver=InMemorySaver()), {"configurable": {"thread_id": "1"}}
    try:
        state = await lead.ainvoke({"messages": task.prompt}, config)
        while asked := state.get("__interrupt__"):
            decisions = [{"type": "approve"} for _ in asked[0].value["action_requests"]]
            state = await lead.ainvoke(Command(resume={"decisions": decisions}), config)
    except APIStatusError:
        return None
    found = state.get("structured_response")
    return CANNOT if isinstance(found, Decline) else found and found.model_dump()
