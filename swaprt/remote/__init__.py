"""What lets a script run once: one process runs it, and the other ranks only hold layers.

    the script's process (the last rank)                      each worker
    model(x) ──> request: changes, function, arguments ──>    applies the changes
                 Calls.module(...)    <── the executor ──>    Calls.module(...)

So the planner and the executor see what they see under `swaprt launch`: every rank makes the same calls.
"""
