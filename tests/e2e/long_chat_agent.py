"""An agent on a real model, with no setting that tells it the size of the context."""

import os

from perdure.adapters import Agent
from perdure.adapters.models import OpenAIChat

model = OpenAIChat("smol", base_url=os.environ["LLAMA_URL"], api_key="none", settings={"max_tokens": 32})
agent = Agent("long", model=model, instructions="Answer in one sentence.", stall_timeout=600)
