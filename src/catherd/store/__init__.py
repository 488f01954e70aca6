"""The schema, its migrations, and the databases that hold it."""
