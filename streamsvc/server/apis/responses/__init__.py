"""OpenAI's Responses API, as a translation of our request and frames."""
