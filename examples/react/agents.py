"""The same agent in two vocabularies. Put OpenAIChat or Anthropic in place of the scripted model."""

from perdure.adapters import Agent
from perdure.adapters.models import ScriptedModel

STORY = (
    "Every word of this reply is stored before it is sent to you. Reload the page and it is replayed from the start, "
    "and then goes on live. Kill the server and a new process finds the reply in the log, and asks the model to go on "
    "from the last stored word. Either way you end with one message, with nothing missing and nothing said twice."
)

model = ScriptedModel(STORY, rate=12)
agents = [Agent("chat", model=model), Agent("chat-ag-ui", model=model, vocabulary="ag-ui")]
