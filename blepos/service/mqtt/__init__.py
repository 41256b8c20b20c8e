"""MQTT transport: broker settings, reconnection and the outgoing message queue."""
