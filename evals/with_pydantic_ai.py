"""Pydantic AI: output tools, an output validator, deferred approval, and agents as tools."""

from pydantic_ai import Agent, DeferredToolRequests, DeferredToolResults, ModelRetry, Tool, UsageLimits
from pydantic_ai.exceptions import AgentRunError
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider
from tasks import CANNOT, Decline

LIMITS = UsageLimits(request_limit=12)


async def solve(task, family, url):
    model = OpenAIChatModel("model", provider=OpenAIProvider(base_url=f"{url}/v1", api_key="none"))
    settings = {"model_settings": {"temperature": 0, "max_tokens": 256}, "retries": 2}

    def checked(work, tools, *outputs):
        outputs = [work.output, Decline, *outputs]
        agent = Agent(model, instructions=work.instructions, tools=tools, output_type=outputs, **settings)

        @agent.output_validator
        def check(output):
            if isinstance(output, work.output) and (problem := work.check(output)):
                raise ModelRetry(problem)
            return output

        return agent

    def as_tool(s):
        inner = checked(s, [s.tool])

        async def ask(id: str) -> dict:
            return (await inner.run(f"{s.objective}\nIts id: {id}", usage_limits=LIMITS)).output.model_dump()

        return Tool(ask, name=s.name, description=s.objective)

    tools = [*task.tools, *map(as_tool, task.specialists)]
    tools += [Tool(task.action, requires_approval=True)] if task.action else []
    agent = checked(task, tools, DeferredToolRequests)
    try:
        result = await agent.run(task.prompt, usage_limits=LIMITS)
        while isinstance(result.output, DeferredToolRequests):
            approved = DeferredToolResults(approvals={call.tool_call_id: True for call in result.output.approvals})
            so_far = {"message_history": result.all_messages(), "usage": result.usage}
            result = await agent.run(deferred_tool_results=approved, usage_limits=LIMITS, **so_far)
    except AgentRunError:
        return None
    return CANNOT if isinstance(result.output, Decline) else result.output.model_dump()
