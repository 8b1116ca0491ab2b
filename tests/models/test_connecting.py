import subprocess
import sys

import httpx2
import pytest
from openai import OpenAI

from tests.support.listening import request
from turnkeep.errors import InvalidRequest, ModelError
from turnkeep.models import connect, open_model


def run(code):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


@pytest.mark.parametrize(
    ("host", "path"),
    [
        ("api.openai.com", "/v1/responses"),
        ("eu.api.openai.com", "/v1/responses"),
        ("api.openai.com.example", "/v1/chat/completions"),
    ],
)
def test_the_dialect_follows_the_base_url(host, path):
    in_process = httpx2.MockTransport(lambda sent: httpx2.Response(400, text=sent.url.path))
    http = httpx2.Client(transport=in_process, trust_env=False)
    client = OpenAI(base_url=f"https://{host}/v1", api_key="-", http_client=http)
    with pytest.raises(ModelError, match=path):
        open_model(client).complete(request())


def test_an_unknown_dialect_is_refused(provider):
    with pytest.raises(InvalidRequest, match="`chat` or `responses`"):
        provider.model("completions")


def test_a_keyless_provider_is_not_sent_openais_key(provider, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-meant-for-openai")
    connect(provider.url, None).complete(request())
    assert "sk-meant" not in str(provider.last.headers)


def test_a_key_is_sent_without_the_newline_that_a_secret_may_end_in(provider):
    connect(provider.url, "the-key\n").complete(request())
    assert provider.last.headers["authorization"] == "Bearer the-key"


def test_openai_needs_a_key():
    with pytest.raises(ModelError, match="API key"):
        connect(None, None)


def test_bedrock_is_signed_with_the_role(provider):
    connect(provider.url, None, bedrock_region="us-west-2").complete(request())
    assert provider.last.headers["authorization"].startswith("AWS4-HMAC-SHA256 Credential=test/")


def test_importing_models_does_not_import_the_sdk():
    assert run("import sys, turnkeep.models; print('openai' in sys.modules)") == ["False"]


def test_the_lean_import_defers_the_types_and_leaves_the_sdk_whole(provider):
    loaded, *texts = run(f"""
import sys
from turnkeep.models import ModelRequest, connect
from turnkeep.models.lean import import_openai_lean
openai = import_openai_lean()
messages = [dict(role="user", content="Hello")]
replies = [
    connect({provider.url!r}, None, api).complete(ModelRequest("m", messages))
    for api in ("chat", "responses")
]
print(sum(name.startswith("openai.types") for name in sys.modules))
print(*(reply.message["content"] for reply in replies))
client = openai.OpenAI(base_url={provider.url!r}, api_key="-")
typed = client.chat.completions.create(model="m", messages=messages)
assert isinstance(typed, openai.types.chat.ChatCompletion)
print(typed.choices[0].message.content, client.responses.create(model="m", input="x").output_text)
assert not hasattr(openai.types, "Nothing") and "Batch" in vars(openai.types)
""")
    assert int(loaded) < 40
    assert texts == ["OK"] * 4


def test_the_lean_import_falls_back_on_an_sdk_of_another_shape(tmp_path):
    (tmp_path / "openai/types").mkdir(parents=True)
    (tmp_path / "openai/__init__.py").write_text("from . import types")
    (tmp_path / "openai/types/__init__.py").write_text("shape = 'new'")
    assert run(f"""
import sys
sys.path.insert(0, {str(tmp_path)!r})
from turnkeep.models.lean import import_openai_lean
print(vars(import_openai_lean().types)["shape"])
""") == ["new"]
