"""Stores read and write conditionally. Rules about sessions live above them."""
