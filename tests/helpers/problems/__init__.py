"""Small seeded models with data, one module for each family of tests."""
