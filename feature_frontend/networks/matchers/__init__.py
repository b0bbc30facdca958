"""Learned matchers."""
