"""The training loop, what it saves to resume from, and metrics."""
