blueprint:
  name: A tag leaves the building
  description: >-
    Runs when a tag becomes `away`, also if it left during a restart or an outage. A failed
    receiver or broker, or a restart, does not trigger it. The actions can use `tag`, and `zone`
    for where it was last.
  domain: automation
  input:
    tag:
      name: The tag's name in blepos
      selector: { text: }
    actions:
      name: Actions
      selector: { action: }
    topic:
      name: Topic
      description: Leave it, unless you changed mqtt.prefix.
      default: blepos/event/+

mode: queued
variables:
  tag: !input tag
  zone: "{{ trigger.payload_json.left }}"
triggers:
  - trigger: mqtt
    topic: !input topic
conditions:
  - "{{ trigger.payload_json.tag == tag | string and trigger.payload_json.entered == 'away' }}"
actions: !input actions
