"""One task: the loop, the gate, budgets, effects, grounding and verification."""
