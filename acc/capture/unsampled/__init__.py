"""fx2trt's two steps, which have no sample to run: a symbolic trace, and normalizing a graph."""
