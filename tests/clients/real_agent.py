"""An agent on the llama.cpp server at MODEL_URL."""

import os

from perdure.adapters import Agent
from perdure.adapters.models import OpenAIChat

SETTINGS = {"temperature": 0, "max_tokens": 120}
model = OpenAIChat("smol", base_url=os.environ["MODEL_URL"], api_key="none", continuation="prefill", settings=SETTINGS)
agent = Agent("real", model=model)
