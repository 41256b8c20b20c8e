"""Constants of the integration."""

DOMAIN = "blepos"
UNIQUE_ID_PREFIX = "blepos_"  # of every entity that the service announces through MQTT discovery
