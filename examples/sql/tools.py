"""TURNKEEP_SQL_URL=sqlite:///shop.sqlite turnkeep serve --tools examples/sql/tools.py"""

import os

from turnkeep.tools.sql import sql_tools

tools = sql_tools(os.environ["TURNKEEP_SQL_URL"])
