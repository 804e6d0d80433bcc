"""The engine's compiled loops. Each has a slow, obvious version in the tests."""
