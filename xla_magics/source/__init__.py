"""Reading and rewriting the user's code. Nothing here runs it."""
