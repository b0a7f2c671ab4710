"""Errors on held-out data, beside the peers that are installed."""
