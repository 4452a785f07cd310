"""Trades a little accuracy for speed."""
