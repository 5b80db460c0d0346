"""`python -m examples.research TOPICS`. Kill it at any point: the same command goes on from there."""

import asyncio
import hashlib
import os
import sys

from examples.research.agent import agent
from perdure.adapters import Runtime


async def main(topics):
    name = hashlib.sha256(topics.encode()).hexdigest()[:16]
    async with Runtime(agent, os.environ["DATABASE_URL"]) as runtime:
        chat = runtime.chat(agent, name)
        await chat.send(topics, request=name)  # a request that is known starts nothing
        result = await chat.result()
        while result.outcome == "waiting":
            for call in result.calls:
                if call.state == "pending" and call.name == "save_finding" and call.approved is None:
                    answer = await asyncio.to_thread(input, f"{call.arguments}\nSave this? [y/N] ")
                    await chat.approve(call.id, answer.strip().lower() == "y")
            result = await chat.result()
        print(result.error or result.text)


if len(sys.argv) != 2 or "DATABASE_URL" not in os.environ:
    sys.exit('Usage: DATABASE_URL=postgresql://... python -m examples.research "one topic, another and a third"')
asyncio.run(main(sys.argv[1]))
