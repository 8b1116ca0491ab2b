import uuid

import pytest
from botocore.exceptions import ClientError

from tests.support.stores import dump
from turnkeep.accounts.providers import ProviderConfig, Providers
from turnkeep.accounts.secrets import SECRET_SECONDS, Secrets, read_secret
from turnkeep.clients import aws_client
from turnkeep.errors import InvalidRequest, ModelError, TurnkeepError
from turnkeep.models import ModelRequest


def ask(opened):
    request = ModelRequest(opened.default_model, [{"role": "user", "content": "Hi"}])
    return opened.model.complete(request).message["content"]


@pytest.fixture
def config(provider, monkeypatch):
    monkeypatch.setenv("PROVIDER_KEY", provider.api_key)
    return ProviderConfig(base_url=provider.url, default_model="small", key_env="PROVIDER_KEY")


def test_a_named_provider_answers_and_its_key_is_not_stored(store, provider, config):
    providers = Providers(store, config.open)
    named = config.model_copy(update={"default_model": "large", "api": "responses"})
    providers.add("big", named)
    assert providers.list() == {"big": named}
    assert ask(providers.get("big")) == ask(providers.get(None)) == "OK"
    assert [(r.api, r.model) for r in provider.requests] == [
        ("responses", "large"),
        ("chat", "small"),
    ]
    assert provider.api_key not in repr(dump(store))
    assert providers.remove("big")
    with pytest.raises(InvalidRequest, match="no provider `big`"):
        providers.get("big")


def test_a_connection_is_reused_until_the_key_changes(provider, config, monkeypatch):
    for _ in range(3):
        ask(config.open())
    assert provider.connections == 1
    monkeypatch.setenv("PROVIDER_KEY", "rotated")
    ask(config.open())
    assert "Bearer rotated" in provider.last.headers.values()


def test_a_missing_key_is_named(config, monkeypatch):
    monkeypatch.delenv("PROVIDER_KEY")
    with pytest.raises(ModelError, match="PROVIDER_KEY"):
        config.open()


@pytest.mark.parametrize(
    "bad",
    [
        {"base_url": "localhost:8000"},
        {"base_url": "https://me:hunter2@localhost/v1"},
        {"base_url": "http://localhost:99999/v1"},
        {"base_url": "http://localhost/v1 "},
        {"base_url": "http://localhost/v1\r"},
        {"default_model": ""},
        {"key_env": "sk-hunter2"},
        {"key_secret": "sk-hunter2"},
        {"key_secret": "a", "key_env": "B"},
        {"api_key": "hunter2"},
    ],
)
def test_a_bad_description_is_refused_without_repeating_a_key(bad):
    with pytest.raises(InvalidRequest) as refused:
        ProviderConfig.parse(bad)
    assert "hunter2" not in refused.value.message


def test_a_key_comes_from_either_of_the_secret_services(aws, provider):
    name = uuid.uuid4().hex
    arn = aws_client("secretsmanager").create_secret(Name=name, SecretString="one\n")["ARN"]
    aws_client("ssm").put_parameter(
        Name=f"/app/{name}", Value=provider.api_key, Type="SecureString"
    )
    assert read_secret(name) == read_secret(arn) == "one"
    assert read_secret(f"/app/{name}") == provider.api_key
    config = ProviderConfig(base_url=provider.url, default_model="m", key_secret=f"/app/{name}")
    assert ask(config.open()) == "OK"
    with pytest.raises(TurnkeepError, match="ParameterNotFound"):
        read_secret("/app/missing")


def test_a_rotated_secret_is_picked_up_in_five_minutes(aws, clock):
    secrets, service = Secrets(clock), aws_client("secretsmanager")
    service.create_secret(Name="key", SecretString="old")
    assert secrets.read("key") == "old"
    service.put_secret_value(SecretId="key", SecretString="new")
    assert secrets.read("key") == "old"
    clock.now += SECRET_SECONDS
    assert secrets.read("key") == "new"


def test_a_secret_is_read_in_the_region_of_its_arn(aws):
    elsewhere = aws_client("secretsmanager", region_name="ap-southeast-2")

    assert read_secret(elsewhere.create_secret(Name="far", SecretString="key")["ARN"]) == "key"


@pytest.mark.parametrize(
    ("code", "status", "retryable"),
    [("ThrottlingException", 400, True), ("Internal", 500, True), ("AccessDenied", 400, False)],
)
def test_only_a_passing_failure_to_read_a_secret_is_retryable(monkeypatch, code, status, retryable):
    class Refusing:
        def get_secret_value(self, **_):
            reply = {"Error": {"Code": code}, "ResponseMetadata": {"HTTPStatusCode": status}}
            raise ClientError(reply, "GetSecretValue")

    monkeypatch.setattr("turnkeep.clients.aws_client", lambda *_, **__: Refusing())

    with pytest.raises(TurnkeepError, match=code) as failed:
        read_secret("refused")
    assert failed.value.retryable is retryable
