"""The Lambda of the tools `sql_schema` and `sql_query`."""

import os

from turnkeep.accounts.secrets import read_secret
from turnkeep.tools import lambda_handler
from turnkeep.tools.sql import sql_tools


def database_url() -> str:
    secret = os.environ.get("TURNKEEP_SQL_URL_SECRET")
    return read_secret(secret) if secret else os.environ.get("TURNKEEP_SQL_URL", "")


handler = lambda_handler(*sql_tools(database_url))
