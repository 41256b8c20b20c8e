"""The service: reads serial ports and MQTT receivers, and publishes positions over MQTT."""
