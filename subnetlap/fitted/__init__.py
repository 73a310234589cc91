"""A posterior together with its model: what a `Laplace` and a served module both hold."""
