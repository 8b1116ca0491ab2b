"""The least that a safe turn can do, by hand: claim, Query, model, transaction."""

import json
import os
import time

import boto3
from aws_lambda_powertools.event_handler import APIGatewayRestResolver
from aws_lambda_powertools.event_handler.exceptions import ServiceError
from openai import OpenAI
from task import MESSAGES_SHOWN, MODEL, STORE, SYSTEM

app = APIGatewayRestResolver()
dynamodb = boto3.client("dynamodb")
openai = OpenAI()
handler = app.resolve


@app.post("/v1/sessions/<session>/turns")
def send(session: str) -> dict:
    question = {"role": "user", "content": app.current_event.json_body["content"]}
    token = os.urandom(8).hex()
    length = claim(session, token)
    items = dynamodb.query(
        TableName=STORE,
        KeyConditionExpression="PK = :session AND begins_with(SK, :message)",
        ExpressionAttributeValues={":session": {"S": session}, ":message": {"S": "m"}},
        ConsistentRead=True,
        ScanIndexForward=False,
        Limit=MESSAGES_SHOWN,
    )["Items"]
    window = [json.loads(item["body"]["S"]) for item in reversed(items)]
    messages = [{"role": "system", "content": SYSTEM}, *window, question]
    completion = openai.chat.completions.create(model=MODEL, messages=messages)
    reply = {"role": "assistant", "content": completion.choices[0].message.content}
    release = {
        "TableName": STORE,
        "Key": key(session, "head"),
        "UpdateExpression": "SET stored_count = :length REMOVE holder, held_until",
        "ConditionExpression": "holder = :token",
        "ExpressionAttributeValues": {":length": {"N": str(length + 2)}, ":token": {"S": token}},
    }
    puts = [
        {"Put": {"TableName": STORE, "Item": message_item(session, position, message)}}
        for position, message in enumerate([question, reply], length)
    ]
    dynamodb.transact_write_items(TransactItems=[*puts, {"Update": release}])
    return {"reply": reply["content"]}


def claim(session: str, token: str) -> int:
    """Take the session's lease, waiting up to 20 s, and return how many messages it has."""
    for _ in range(200):
        now = int(time.time())
        try:
            head = dynamodb.update_item(
                TableName=STORE,
                Key=key(session, "head"),
                UpdateExpression="SET holder = :token, held_until = :until",
                ConditionExpression="attribute_not_exists(holder) OR held_until < :now",
                ExpressionAttributeValues={
                    ":token": {"S": token},
                    ":until": {"N": str(now + 15)},
                    ":now": {"N": str(now)},
                },
                ReturnValues="ALL_NEW",
            )["Attributes"]
            return int(head.get("stored_count", {"N": 0})["N"])
        except dynamodb.exceptions.ConditionalCheckFailedException:
            time.sleep(0.1)
    raise ServiceError(409, "The session is busy.")


def key(session: str, sort: str) -> dict:
    return {"PK": {"S": session}, "SK": {"S": sort}}


def message_item(session: str, position: int, message: dict) -> dict:
    return key(session, f"m{position:09d}") | {"body": {"S": json.dumps(message)}}


def seed(session: str, messages: list[dict]) -> None:
    items = [message_item(session, *each) for each in enumerate(messages)]
    items.append(key(session, "head") | {"stored_count": {"N": str(len(messages))}})
    for start in range(0, len(items), 25):
        puts = [{"PutRequest": {"Item": item}} for item in items[start : start + 25]]
        dynamodb.batch_write_item(RequestItems={STORE: puts})


def stream(session: str, text: str) -> int:
    """Only read the SDK's stream: nothing is loaded, stored or passed on."""
    messages = [{"role": "user", "content": text}]
    chunks = openai.chat.completions.create(model=MODEL, messages=messages, stream=True)
    return sum(bool(chunk.choices[0].delta.content) for chunk in chunks)
