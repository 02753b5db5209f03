"""Renders a chat template so that only the template's own text can become control tokens."""
