"""From the posterior to predictions."""
