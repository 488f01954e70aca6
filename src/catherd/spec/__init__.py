"""What users declare, as immutable values: loading, schemas, expressions and lint."""
