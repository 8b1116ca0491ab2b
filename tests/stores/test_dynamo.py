import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.aws import moto_server, new_dynamo_store
from tests.support.stores import dump
from turnkeep.clients import aws_client
from turnkeep.errors import StorageUnavailable
from turnkeep.stores import DynamoStore
from turnkeep.stores.protocol import Item, Key, Put, Update

KEY = Key("p", "a")
ADDRESS = {"session_id": {"S": "p"}, "sk": {"S": "a"}}


@pytest.mark.parametrize("region", ["us-east-1", "eu-west-1"])
def test_create_makes_an_expiring_table_and_a_private_bucket_once(aws, region):
    store = DynamoStore("chats", "files", region=region)
    store.create()
    store.transact([Put(KEY, {"n": 1})])
    store.put_blob("name", b"data")
    store.create()
    assert dump(store) == ([Item(KEY, {"n": 1})], {"name": b"data"})
    expiry = aws_client("dynamodb", region_name=region).describe_time_to_live(TableName="chats")
    assert expiry["TimeToLiveDescription"]["AttributeName"] == "ttl"
    blocks = aws_client("s3").get_public_access_block(Bucket="files")
    assert list(blocks["PublicAccessBlockConfiguration"].values()) == [True] * 4


def test_a_missing_bucket_is_not_taken_for_a_missing_blob(aws):
    with pytest.raises(StorageUnavailable, match="files: it does not exist"):
        DynamoStore("chats", "files").get_blob("name")


def test_a_newer_format_says_to_upgrade_and_is_left_alone(dynamo_store):
    client, table = aws_client("dynamodb"), dynamo_store.table
    dynamo_store.update(Update(KEY, {}))
    assert client.get_item(TableName=table, Key=ADDRESS)["Item"] == ADDRESS | {"v": {"N": "1"}}
    client.put_item(TableName=table, Item=ADDRESS | {"v": {"N": "2"}})
    with pytest.raises(StorageUnavailable, match="Upgrade"):
        dynamo_store.update(Update(KEY, {"n": 1}))
    with pytest.raises(StorageUnavailable, match="Upgrade"):
        dynamo_store.get([KEY])


def test_another_process_finds_the_store_through_the_environment():
    code = (
        "import sys; from turnkeep.stores import DynamoStore;"
        "from turnkeep.stores.protocol import *;"
        "store = DynamoStore(*sys.argv[1:]); store.put_blob('name', b'data');"
        "store.update(Update(Key('p', 'a'), {'n': 1}))"
    )
    with moto_server() as url:
        store = new_dynamo_store(url)
        command = [sys.executable, "-c", code, store.table, store.bucket]
        subprocess.run(command, env=os.environ | {"AWS_ENDPOINT_URL": url}, check=True)
        assert dump(store) == ([Item(KEY, {"n": 1})], {"name": b"data"})


def test_threads_share_one_client_for_each_configuration():
    with ThreadPoolExecutor(8) as threads:
        clients = set(threads.map(lambda n: aws_client("s3", read_timeout=7 + n % 2), range(8)))
    assert sorted(client.meta.config.read_timeout for client in clients) == [7, 8]
