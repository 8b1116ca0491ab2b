"""OpenAI's Conversations and Responses API, as a translation over sessions and turns."""

from turnkeep.http.openai_api import conversations, models, responses
from turnkeep.http.openai_api.table import routes

__all__ = ["conversations", "models", "responses", "routes"]
