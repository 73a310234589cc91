"""What several test files share: oracles, problems, checks and a simulated device."""
