"""Training of the extractors, the matchers and the confidence model."""
