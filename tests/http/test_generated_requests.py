"""Requests that schemathesis makes up from the OpenAPI file, valid and not."""

import os

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from tests.http.answers import ok, said
from tests.http.conftest import DOCUMENT

EXAMPLES = int(os.environ.get("TURNKEEP_TEST_EXAMPLES", "6"))
SCHEMA = schemathesis.openapi.from_dict(DOCUMENT)
WITH_INPUT = [
    (path, method)
    for path, methods in DOCUMENT["paths"].items()
    for method, operation in methods.items()
    if "requestBody" in operation
    or any(p["in"] == "query" for p in operation.get("parameters", ()))
]


@pytest.mark.filterwarnings("ignore:Do not use the `random` module")  # schemathesis does
@pytest.mark.parametrize(("path", "method"), WITH_INPUT)
def test_no_request_is_a_server_error(server, path, method):
    ok(server.client.post("/v1/sessions", json={"id": "s", "messages": said("q", "a")}), 201)
    turn = ok(server.send("s"))
    ids = {"id": "s", "turn_id": turn["id"], "message_id": turn["messages"][0]["id"]}
    url, operation = path.format(name="a", user_id="default", **ids), SCHEMA[path][method]

    @settings(
        max_examples=EXAMPLES, phases=[Phase.generate], suppress_health_check=list(HealthCheck)
    )
    @given(
        st.one_of([operation.as_strategy(generation_mode=m) for m in schemathesis.GenerationMode])
    )
    def attempt(case):
        sent = case.as_transport_kwargs(base_url=server.url)
        body = {"content": sent["data"]} if "data" in sent else {"json": sent.get("json")}
        query = {name: str(value) for name, value in (case.query or {}).items()}

        response = server.client.request(method, url, params=query, **body)

        assert response.status_code not in (500, 503), response.text

    attempt()
