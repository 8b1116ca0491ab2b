"""Conversations and tool calls for language models, kept in your own AWS account."""
