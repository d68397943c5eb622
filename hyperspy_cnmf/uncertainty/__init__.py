"""Error estimates for a fused result."""
