"""Tools: plain functions and Lambdas that a model may call."""
