"""Merging the frames of a fast, repeated scan: drift, scan distortion and beam damage."""
