"""The chapter on tokenizing, which replays the model's own tokenizer move by move."""
