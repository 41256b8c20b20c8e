"""The learning sample: a bounded, diverse sample of unlabelled RSSI readings."""
