# The Home Assistant add-on. It is here because the Supervisor builds from this file's directory.
name: blepos
version: "0.2.0"
slug: blepos
description: Shows which room each person, phone and tag is in, using your Bluetooth receivers
arch: [aarch64, amd64]
services: ["mqtt:want"]
ingress: true
ingress_port: 8099
ingress_stream: true
panel_icon: mdi:map-marker-radius
watchdog: "tcp://[HOST]:[PORT:8099]"
ports:
  8099/tcp: null
map:
  - type: app_config
    read_only: false
backup: hot # a restart would interrupt automations
backup_pre: blepos container --backup-hook pre
backup_post: blepos container --backup-hook post
backup_exclude: [".backup-in-progress", ".*.part", "tag-state*.json"]
uart: true
options: {}
schema:
  serial_port: device(subsystem=tty)?
