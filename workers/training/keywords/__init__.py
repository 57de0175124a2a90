"""Training and evaluation of the keyword head and the object verifier."""
