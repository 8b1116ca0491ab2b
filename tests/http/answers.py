"""Reading what the server said."""


def ok(response, status=200):
    assert response.status_code == status, response.text
    return response.json() if response.content else None


def refusal(response):
    """The status and the code."""
    return response.status_code, response.json()["error"]["code"]


def said(*texts):
    """A history in which the user and the assistant take turns."""
    roles = ("user", "assistant")
    return [{"role": roles[index % 2], "content": text} for index, text in enumerate(texts)]


def every_page(client, path, **query):
    page = ok(client.get(path, params=query))
    yield from page["data"]
    if page["next_cursor"]:
        yield from every_page(client, path, **query | {"cursor": page["next_cursor"]})
