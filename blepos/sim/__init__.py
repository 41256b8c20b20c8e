"""Simulation of radio propagation, tags, anchors, the coordinator and faults."""
