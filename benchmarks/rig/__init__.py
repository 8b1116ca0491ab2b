"""Lambda functions on this machine, with a clock and a meter on everything that they call."""
