#!/bin/sh
# Lambda Web Adapter starts this in place of the Python runtime, which would have put the layer
# on the path.
export PYTHONPATH="/opt/python${PYTHONPATH:+:$PYTHONPATH}"
exec python -m turnkeep.aws.stream
