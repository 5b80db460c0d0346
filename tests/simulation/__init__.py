"""The real core in a model world, driven three ways: by seeds, by Hypothesis, and through every interleaving."""
