"""Venn-Abers: a binary model's sets, and a pair of probabilities of which one is calibrated."""
