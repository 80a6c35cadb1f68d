"""The construction of verdicts and their messages. Nothing here calls the user's code."""
