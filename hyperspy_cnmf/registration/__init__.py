"""Shift searches, and the registration of scans in space and in energy."""
