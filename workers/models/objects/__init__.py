"""OverFeat (Sermanet et al., arXiv 1312.6229) on a frozen residual trunk."""
