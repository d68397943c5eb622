"""Pan-sharpening: one low-rank model from a fine, noisy scan and a coarse, long-dwell one."""
