"""What holds unless the user or the model says otherwise. The commands' help reads it too."""

MAX_TOKENS = 256
MAX_ANSWER = 1_024  # tokens, in a chat
TEMPERATURE = 0.8
MIN_P = 0.05  # unless either says anything at all about how to draw
BATCH = 32  # prompts
BEAM = 4
