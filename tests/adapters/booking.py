"""An exactly-once tool that a test can hold up at each point of its transaction, with advisory locks."""

import os

import asyncpg

from perdure.adapters import Agent, exactly_once
from perdure.adapters.models import Call, ScriptedModel

IN_THE_WORK = 1
IN_THE_COMMIT = 2
SCHEMA = f"""
    CREATE TABLE bookings (id serial, seat text);
    CREATE FUNCTION hold() RETURNS trigger LANGUAGE plpgsql AS $$
    BEGIN
        LOOP
            BEGIN
                PERFORM pg_advisory_xact_lock({IN_THE_COMMIT});
                RETURN NULL;
            EXCEPTION WHEN query_canceled THEN  -- as a commit that is too far along to be cancelled
                PERFORM nextval('cancellations');
            END;
        END LOOP;
    END $$;
    CREATE SEQUENCE cancellations;
    CREATE CONSTRAINT TRIGGER hold AFTER INSERT ON bookings INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION hold();
"""


async def book(connection: asyncpg.Connection, seat: str) -> int:
    """Returns the number of the run that wrote, since a sequence is not rolled back."""
    run = await connection.fetchval("INSERT INTO bookings (seat) VALUES ($1) RETURNING id", seat)
    await connection.execute("SELECT pg_advisory_xact_lock($1)", IN_THE_WORK)
    return run


def desk(url, function=book, **terms):
    return Agent(
        "desk",
        model=ScriptedModel([Call("book", {"seat": "4A"}), "Booked."]),
        tools=[exactly_once(name="book", **terms)(function)],
        lifespan=lambda: asyncpg.create_pool(url, min_size=1, max_size=3),
    )


def producing_desk(url):
    async def producer(turn):
        yield {"type": "tool-input-available", "toolCallId": "call", "toolName": "book", "input": {"seat": "4A"}}
        await turn.run_tool(exactly_once(book), {"seat": "4A"}, call_id="call")

    return Agent("desk", producer=producer, lifespan=lambda: asyncpg.create_pool(url, min_size=1, max_size=3))


agent = desk(os.environ.get("BOOKINGS_URL"))
