"""The job that every contestant is given.

Each `with_*.py` has `async def build(url, store, transport)`, and gives two functions from a prompt to a `Finding`:
one for the researcher alone, and one for all three agents. `store` is a SQLite file, or None to store nothing.
"""

from pydantic import BaseModel

MODEL, KEY = "gpt-4o", "none"
ROLES = {
    "researcher": "You do research. Gather the figure with the lookup tool, and report it.",
    "analyst": "You analyse. Check the finding that you are given, and report your own figure.",
    "writer": "You write. Make the final report from the analysis that you are given.",
}
looked_up = 0


class Finding(BaseModel):
    summary: str
    value: int
    tags: list[str]


async def lookup(x: int) -> int:
    """Look up the figure that follows x."""
    global looked_up  # noqa: PLW0603
    looked_up += 1
    return x + 1


def openai_client(url, transport):
    import openai

    http = openai.DefaultAioHttpClient() if transport == "aiohttp" else None
    return openai.AsyncOpenAI(base_url=url, api_key=KEY, http_client=http)


def in_a_row(ask):
    """Three calls one after another, which costs a peer less than its own workflow engine."""

    async def alone(prompt):
        return await ask("researcher", prompt)

    async def together(prompt):
        for role in ROLES:
            finding = await ask(role, prompt)
            prompt = finding.model_dump_json()
        return finding

    return alone, together
