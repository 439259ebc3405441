"""`glassformer serve`: OpenAI's protocol and the live page, for one model on this machine."""
