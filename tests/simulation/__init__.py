"""The shipped runtime in a model world, driven by seeds and by Hypothesis, and the bare core in every interleaving."""
