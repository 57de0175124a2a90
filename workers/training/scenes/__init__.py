"""Training and evaluation of the scene head."""
