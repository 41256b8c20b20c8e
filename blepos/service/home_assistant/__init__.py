"""Exposes tags, zones and anchors as Home Assistant devices, and uses its Bluetooth scanners."""
