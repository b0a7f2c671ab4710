"""The cases of speed.py. Each function runs in a process of its own, and returns table rows."""
