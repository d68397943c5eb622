"""Hierarchical clustering: features, linkage, and the cut of the tree."""
