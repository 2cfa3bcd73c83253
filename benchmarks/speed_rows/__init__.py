"""The rows of `speed.py`. Each function times one side of a row, in a process of its own."""
