"""Durable mailboxes, timers and the journal. Knows nothing of agents."""
