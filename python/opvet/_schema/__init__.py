"""Stand-ins for torch's SchemaCheckMode and the queries that go with it."""
