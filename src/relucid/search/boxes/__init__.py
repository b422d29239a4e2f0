"""Properties of many boxes: they are bounded, halved and attacked in batches, and only the hard ones one by one."""
