"""The batch loop: claim, fetch, decode, infer, store."""
