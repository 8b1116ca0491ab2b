"""What AWS does and moto does not, played to a real botocore client."""

import json
from types import SimpleNamespace

import pytest
from botocore.awsrequest import AWSResponse
from botocore.config import Config
from botocore.exceptions import ReadTimeoutError
from botocore.session import Session

from turnkeep.errors import StorageUnavailable
from turnkeep.stores import DynamoStore
from turnkeep.stores.protocol import Check, ConditionFailed, Item, Key, Page, Put, Update

A, B = Key("p", "a"), Key("p", "b")
PAIR = [Put(A, {}), Put(B, {}, expect={"n": None})]
SESSION = Session()


def scripted(*replies, service="dynamodb", patience=5):
    """A store whose requests get `replies`, the last one for ever; and the requests it sent."""
    sent = []

    def answer(request, **_):
        sent.append(json.loads(request.body) if service == "dynamodb" else request.body)
        reply = replies[min(len(sent), len(replies)) - 1]
        if isinstance(reply, Exception):
            raise reply
        body = (reply if isinstance(reply, str) else json.dumps(reply)).encode()
        raw = SimpleNamespace(stream=lambda: [body])
        return AWSResponse(request.url, 400 if "__type" in reply else 200, {}, raw)

    config = Config(retries={"total_max_attempts": 1})
    client = SESSION.create_client(service, endpoint_url="http://scripted.invalid", config=config)
    client.meta.events.register_first("before-send", answer)
    return DynamoStore("chats", "files", patience=patience, **{service: client}), sent


def failure(code, **more):
    return {"__type": f"com.amazonaws.dynamodb.v20120810#{code}", "message": "arn:aws:1", **more}


def cancelled(*codes):
    return failure("TransactionCanceledException", CancellationReasons=[{"Code": c} for c in codes])


def stored(key, **fields):
    return {"session_id": {"S": key.partition}, "sk": {"S": key.sort}, "v": {"N": "1"}, **fields}


@pytest.mark.parametrize("code", ["TransactionConflictException", "ThrottlingException"])
def test_a_plain_write_outlasts_contention(code):
    store, sent = scripted(failure(code), failure(code), {"Attributes": stored(A)})
    assert store.update(Update(A, {})) == Item(A, {})
    assert len(sent) == 3


@pytest.mark.parametrize(
    "code", ["TransactionConflict", "ThrottlingError", "ProvisionedThroughputExceeded"]
)
def test_a_cancelled_transaction_is_sent_again_as_a_new_one(code):
    store, sent = scripted(cancelled("None", code), {})
    store.transact(PAIR)
    first, second = sent
    assert first["TransactItems"] == second["TransactItems"]
    assert first["ClientRequestToken"] != second["ClientRequestToken"]


def test_a_transaction_in_progress_keeps_its_token():
    store, sent = scripted(failure("TransactionInProgressException"), {})
    store.transact(PAIR)
    assert sent[0] == sent[1]


def test_a_conflict_does_not_hide_which_condition_fails_first():
    failed = "ConditionalCheckFailed"
    store, _ = scripted(cancelled("TransactionConflict", failed), cancelled(failed, failed))
    with pytest.raises(ConditionFailed) as raised:
        store.transact(PAIR)
    assert raised.value.key == A


def test_endless_contention_is_given_up():
    store, _ = scripted(cancelled("TransactionConflict", "None"), patience=0.05)
    with pytest.raises(StorageUnavailable, match="TransactionConflict") as raised:
        store.transact(PAIR)
    assert raised.value.retryable


def test_an_invalid_change_in_a_transaction_is_a_value_error():
    store, _ = scripted(cancelled("None", "ValidationError"))
    with pytest.raises(ValueError, match="refused"):
        store.transact(PAIR)


def test_unprocessed_writes_are_sent_again():
    left = {"chats": [{"PutRequest": {"Item": stored(B)}}]}
    store, sent = scripted({"UnprocessedItems": left}, {"UnprocessedItems": {}})
    store.batch([Put(A, {}), Put(B, {})])
    assert [request["RequestItems"] for request in sent[1:]] == [left]


def test_writes_that_are_never_processed_are_an_error():
    left = {"chats": [{"PutRequest": {"Item": stored(B)}}]}
    store, _ = scripted({"UnprocessedItems": left}, patience=0.05)
    with pytest.raises(StorageUnavailable, match="UnprocessedItems"):
        store.batch([Put(A, {}), Put(B, {})])


def test_unprocessed_keys_are_read_again_consistently():
    left = {
        "chats": {"Keys": [{"session_id": {"S": "p"}, "sk": {"S": "a"}}], "ConsistentRead": True}
    }
    store, sent = scripted(
        {"Responses": {"chats": [stored(B)]}, "UnprocessedKeys": left},
        {"Responses": {"chats": [stored(A)]}},
    )
    assert store.get([A, B, A]) == [Item(A, {}), Item(B, {}), Item(A, {})]
    reads = [request["RequestItems"]["chats"] for request in sent]
    assert [(len(read["Keys"]), read["ConsistentRead"]) for read in reads] == [(2, True), (1, True)]


def test_an_empty_page_is_read_past():
    store, sent = scripted({"Items": [], "LastEvaluatedKey": stored(A)}, {"Items": [stored(B)]})
    assert store.query("p", "a", "z", limit=5) == Page([Item(B, {})], more=False)
    assert (sent[1]["ExclusiveStartKey"], sent[1]["ConsistentRead"]) == (stored(A), True)


def test_a_listing_is_filled_from_several_pages():
    first, second = (stored(key, due_order={"S": "1"}) for key in (A, B))
    store, sent = scripted(*({"Items": [e], "LastEvaluatedKey": e} for e in (first, second)))
    assert [entry.key for entry in store.listing("due", "g", limit=2)] == [A, B]
    assert [request["Limit"] for request in sent] == [2, 1]


def test_small_calls_use_the_cheapest_request():
    store, sent = scripted({})
    store.get([])
    store.transact([])
    store.get([A, A])
    store.transact([Check(A, {"n": None})])
    store.transact([Put(A, {})])
    read = {"TableName", "Key", "ConsistentRead"}
    assert [set(request) for request in sent] == [read, read, {"TableName", "Item"}]


@pytest.mark.parametrize(
    ("reply", "cause", "retryable"),
    [
        (failure("ResourceNotFoundException"), "chats: it does not exist", False),
        (failure("AccessDeniedException"), "chats: access is denied", False),
        (failure("InternalServerError"), "InternalServerError", True),
        (ReadTimeoutError(endpoint_url="dynamodb"), "Read timeout", True),
    ],
)
def test_other_failures_name_their_cause(reply, cause, retryable):
    store, sent = scripted(reply)
    with pytest.raises(StorageUnavailable, match=cause) as raised:
        store.update(Update(A, {}))
    assert (raised.value.retryable, len(sent)) == (retryable, 1)
    assert "arn:" not in raised.value.message


LISTED = (
    "<ListBucketResult><Contents><Key>a/1</Key></Contents>"
    "<Contents><Key>a/2</Key></Contents></ListBucketResult>"
)
KEPT = "<DeleteResult><Error><Key>a/2</Key><Code>{}</Code></Error></DeleteResult>"


def test_blobs_that_s3_failed_to_delete_are_tried_again():
    store, sent = scripted(LISTED, KEPT.format("InternalError"), "<DeleteResult/>", service="s3")
    store.delete_blobs("a/")
    assert [(b"a/1" in body, b"a/2" in body) for body in sent[1:]] == [(True, True), (False, True)]


def test_blobs_that_may_not_be_deleted_are_an_error():
    store, _ = scripted(LISTED, KEPT.format("AccessDenied"), service="s3")
    with pytest.raises(StorageUnavailable, match="AccessDenied"):
        store.delete_blobs("a/")
