"""Compares MARINE's untrained, trained and oracle operators with every baseline, on real questions."""
