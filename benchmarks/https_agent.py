"""The agent that the probe drives over HTTPS, as a user would write it. The environment names the provider."""

import os

from perdure.adapters import Agent, models

agent = Agent("chat", model=getattr(models, os.environ["BENCHMARK_MODEL"])("benchmark"))
