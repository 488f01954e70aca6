"""Durable, it writes a checkpoint after each batch of tool calls."""

import uuid

from agno.agent import Agent
from agno.models.openai import OpenAIChat
from job import MODEL, ROLES, Finding, in_a_row, lookup, openai_client


async def build(url, store, transport):
    settings = {"model": OpenAIChat(id=MODEL, async_client=openai_client(url, transport)), "telemetry": False}
    if store:
        from agno.db.sqlite import SqliteDb

        settings |= {"db": SqliteDb(db_file=store), "checkpoint": "tool-batch"}
    agents = {
        role: Agent(
            name=role, instructions=text, tools=[lookup] * (role == "researcher"), output_schema=Finding, **settings
        )
        for role, text in ROLES.items()
    }

    async def ask(role, prompt):
        return (await agents[role].arun(prompt, session_id=str(uuid.uuid4()))).content

    return in_a_row(ask)
