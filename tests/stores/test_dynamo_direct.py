"""The short way to DynamoDB must send what botocore would, and leave faults to it."""

import json
import zlib
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest
from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSResponse
from botocore.config import Config
from botocore.exceptions import ClientError, ReadTimeoutError
from botocore.session import Session

from turnkeep.stores.dynamo_direct import call_directly

REQUEST = {"TableName": "chats", "Key": {"session_id": {"S": "会话"}, "sk": {"S": "head"}}}
FOUND = {"Item": {"n": {"N": "1"}}}


def reply(body, status=200, **headers):
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    headers = {"x-amz-crc32": str(zlib.crc32(data))} | headers
    return AWSResponse("", status, headers, SimpleNamespace(stream=lambda: [data]))


def scripted(*replies):
    """A client with a role's credentials that is given `replies`; and the requests it sent."""
    sent = []

    def answer(request, **_):
        sent.append(request)
        if isinstance(given := replies[len(sent) - 1], Exception):
            raise given
        return given

    config = Config(retries={"total_max_attempts": 1})
    client = Session().create_client(
        "dynamodb",
        "eu-north-1",
        aws_access_key_id="id",
        aws_secret_access_key="secret",
        aws_session_token="token",
        config=config,
    )
    client.meta.events.register_first("before-send", answer)
    return client, sent


def test_the_request_and_its_signature_are_those_of_botocore(monkeypatch):
    monkeypatch.setattr(
        "botocore.auth.get_current_datetime", lambda: datetime(2030, 1, 1, 0, 0, 0, 0, UTC)
    )
    # The signature covers the body's bytes, and the two space their JSON differently.
    monkeypatch.setattr(SigV4Auth, "payload", lambda *_: "same")
    client, sent = scripted(reply(FOUND), reply(FOUND))

    assert call_directly(client, "get_item", REQUEST) == FOUND
    client.get_item(**REQUEST)

    ours, theirs = sent
    assert (ours.url, json.loads(ours.body)) == (theirs.url, json.loads(theirs.body))
    for name in ("Authorization", "Content-Type", "X-Amz-Security-Token", "X-Amz-Target"):
        assert ours.headers[name] == theirs.headers[name].decode()


def test_a_failed_condition_is_not_sent_again():
    client, sent = scripted(reply({"__type": "v1#ConditionalCheckFailedException", **FOUND}, 400))

    with pytest.raises(ClientError, match="ConditionalCheckFailedException") as raised:
        call_directly(client, "delete_item", REQUEST)

    assert (raised.value.response["Item"], len(sent)) == (FOUND["Item"], 1)


@pytest.mark.parametrize(
    "fault",
    [
        ReadTimeoutError(endpoint_url="dynamodb"),
        reply({"__type": "v1#InternalServerError"}, 500),
        reply({"__type": "v1#ThrottlingException"}, 400),
        reply(b"<html>Bad gateway</html>", 502),
        reply({"Item": {"n": {"N": "7"}}}, **{"x-amz-crc32": "1"}),
    ],
)
def test_a_fault_is_left_to_the_client(fault):
    client, sent = scripted(fault, reply(FOUND))

    assert call_directly(client, "get_item", REQUEST)["Item"] == FOUND["Item"]
    assert len(sent) == 2
