"""Runs a user's code in another process, which is the only place where any code can be stopped.

`client` has the interface. `process` starts and ends one worker process, `server` runs inside it, and `messages` are
what the two exchange.
"""
