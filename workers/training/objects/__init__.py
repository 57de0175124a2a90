"""Training and evaluation of the OverFeat detector."""
