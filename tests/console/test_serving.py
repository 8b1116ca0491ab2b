import re

import pytest


def script_of(server):
    return "/" + re.search(r'src="([^"]+)"', server.connect().get("/console").text)[1]


def test_the_page_needs_no_key_and_has_a_strict_policy(server):
    page = server.connect().get("/console")
    assert page.headers["content-type"] == "text/html; charset=utf-8"
    policy = page.headers["content-security-policy"].split("; ")
    assert {"default-src 'none'", "script-src 'self'", "img-src data:"} <= set(policy)
    assert "unsafe" not in str(policy)


def test_files_are_cached_for_good_and_the_page_is_not(server):
    script = server.connect().get(script_of(server))
    assert script.headers["content-type"] == "text/javascript; charset=utf-8"
    assert "immutable" in script.headers["cache-control"]
    assert server.connect().get("/console").headers["cache-control"] == "no-store"


@pytest.mark.parametrize("name", ["missing.js", "index.html", "..%2Fpages.py"])
def test_only_scripts_and_styles_are_served(server, name):
    assert server.connect().get(script_of(server).replace("main.js", name)).status_code == 404


def test_a_file_of_another_version_is_not_cached_as_this_one(server):
    assert server.connect().get("/console/older/main.js").status_code == 404
