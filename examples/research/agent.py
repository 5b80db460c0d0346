"""An editor that sends researchers into a library, three at a time, and publishes what they find."""

import os
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import asyncpg

from examples.research import scripts
from perdure.adapters import Agent, Mcp, exactly_once
from perdure.adapters.models import OpenAIChat, ScriptedModel

HERE = Path(__file__).parent
LIBRARY = os.environ.get("RESEARCH_LIBRARY", str(HERE.parents[1] / "docs"))
SCHEMA = """
    CREATE TABLE IF NOT EXISTS findings (id serial PRIMARY KEY, topic text, source text, quote text);
    CREATE TABLE IF NOT EXISTS reports (id serial PRIMARY KEY, title text, body text);
"""


@asynccontextmanager
async def open_database():
    async with asyncpg.create_pool(os.environ["DATABASE_URL"], min_size=1) as pool:
        await pool.execute(SCHEMA)
        yield pool


@exactly_once(needs_approval=True)
async def save_finding(connection: asyncpg.Connection, topic: str, source: str, quote: str) -> str:
    """Save a passage, with the file that it is from."""
    insert = "INSERT INTO findings (topic, source, quote) VALUES ($1, $2, $3) RETURNING id"
    return f"Saved as finding {await connection.fetchval(insert, topic, source, quote)}."


@exactly_once
async def publish(connection: asyncpg.Connection, title: str, body: str) -> str:
    """Publish the finished report."""
    insert = "INSERT INTO reports (title, body) VALUES ($1, $2) RETURNING id"
    return f"Published as report {await connection.fetchval(insert, title, body)}."


def model(script):
    name = os.environ.get("RESEARCH_MODEL")
    return OpenAIChat(name) if name else ScriptedModel(script, rate=30)


library = Mcp([sys.executable, str(HERE / "library.py"), LIBRARY], trust_hints=True)

researcher = Agent(
    "researcher",
    model=model(scripts.researcher),
    instructions="Search the library for your topic, save the best passage, and answer with it and its source.",
    tools=[library, save_finding],
    lifespan=open_database,
)

agent = Agent(
    "editor",
    model=model(scripts.editor),
    instructions="Give each topic to a researcher, all at once. Publish one report of their findings, and show it.",
    tools=[researcher.as_tool("Look into one topic."), publish],
    tool_call_concurrency=3,
    lifespan=open_database,
)
