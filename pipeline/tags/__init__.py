"""Pure derivation of tags from model results."""
