"""Zone labels from answers and motion sensors, the choice of questions, and each zone's status.

`frames` averages the readings, `clusters` groups the frames, and `trees` is a prior over the zones
of the clusters. `posterior` adds the evidence, and the other modules are computed from it.
"""
