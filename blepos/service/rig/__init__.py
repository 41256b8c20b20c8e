"""Serial access to a rig's coordinator, and commands to its anchors."""
