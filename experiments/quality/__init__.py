"""How good the uncertainty is, beside other methods: the figures of docs/results.md."""
