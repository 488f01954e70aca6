"""Many tasks: runs, workflows, sagas and people's decisions."""
