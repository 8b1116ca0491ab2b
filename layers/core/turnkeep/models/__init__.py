"""Language models behind one protocol. The openai SDK is imported when a client is first needed."""

from typing import TYPE_CHECKING, Literal

from turnkeep.errors import InvalidRequest, ModelError
from turnkeep.models.protocol import Listener, Model, ModelRequest, Reply

if TYPE_CHECKING:
    from openai import OpenAI

__all__ = ["Api", "Listener", "Model", "ModelRequest", "Reply", "connect", "open_model"]

Api = Literal["chat", "responses"]

_OPENAI_URL = "https://api.openai.com/v1"


def is_openai(host: str) -> bool:
    """Whether a host is OpenAI's own API, in any region."""
    return f".{host}".endswith(".api.openai.com")


def open_model(client: "OpenAI", api: Api | None = None) -> Model:
    """The model behind `client`: Responses for OpenAI itself, Chat Completions for the rest."""
    from turnkeep.models.remote import RemoteModel

    if api is None:
        api = "responses" if is_openai(client.base_url.host) else "chat"
    if api == "chat":
        from turnkeep.models.chat import Chat

        return RemoteModel(client, Chat)
    if api == "responses":
        from turnkeep.models.responses import Responses

        return RemoteModel(client, Responses)
    raise InvalidRequest(f"The model API must be `chat` or `responses`, not {api!r}.", param="api")


def connect(
    base_url: str | None,
    api_key: str | None,
    api: Api | None = None,
    bedrock_region: str | None = None,
) -> Model:
    """A provider's model. No URL means OpenAI; Bedrock without a key signs with the AWS role."""
    import httpx2
    from openai import DefaultHttpxClient, OpenAI

    api_key = (api_key or "").strip() or None
    if not (api_key or base_url or bedrock_region):
        raise ModelError("OpenAI needs an API key, and none is set.", retryable=False)
    # The default drops a connection after 5 s, so nearly every turn would pay for a TLS handshake.
    http = DefaultHttpxClient(limits=httpx2.Limits(max_connections=1000, keepalive_expiry=50))
    if bedrock_region:
        from openai.providers import bedrock

        provider = bedrock(region=bedrock_region, base_url=base_url or None, api_key=api_key)
        return open_model(OpenAI(provider=provider, http_client=http), api)
    # Given no key, the SDK would send OPENAI_API_KEY to whichever provider this is.
    client = OpenAI(base_url=base_url or _OPENAI_URL, api_key=api_key or "-", http_client=http)
    return open_model(client, api)
