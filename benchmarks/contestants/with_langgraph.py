"""Durable, it saves a checkpoint before each step goes on."""

import uuid

from job import KEY, MODEL, ROLES, Finding, in_a_row, lookup
from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from openai import DefaultAioHttpClient


async def build(url, store, transport):
    http = DefaultAioHttpClient() if transport == "aiohttp" else None
    model = ChatOpenAI(model=MODEL, base_url=url, api_key=KEY, use_responses_api=False, http_async_client=http)
    saver = None
    if store:
        import aiosqlite
        from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
        from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

        serde = JsonPlusSerializer(allowed_msgpack_modules=[(Finding.__module__, Finding.__name__)])
        await (saver := AsyncSqliteSaver(await aiosqlite.connect(store), serde=serde)).setup()
    agents = {
        role: create_agent(
            model, [lookup] * (role == "researcher"), system_prompt=text, response_format=Finding, checkpointer=saver
        )
        for role, text in ROLES.items()
    }

    async def ask(role, prompt):
        config = {"recursion_limit": 1000, "configurable": {"thread_id": str(uuid.uuid4())}}
        state = await agents[role].ainvoke({"messages": prompt}, config, durability="sync" if store else None)
        return state["structured_response"]

    return in_a_row(ask)
