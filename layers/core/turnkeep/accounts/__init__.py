"""Who may do what: keys, tokens, agents, granted tools, providers, usage and limits."""
