blueprint:
  name: A tag has not moved for hours
  description: >-
    Runs once, when a tag has been received in one position for this long. If that time falls in a
    restart or an outage, it runs afterwards. Do not rely on it for anyone's safety: a tag that is
    out of range, or whose battery is empty, does not count as still.
  domain: automation
  input:
    still_since:
      name: The tag's Still since sensor
      selector:
        entity:
          filter: { integration: mqtt, device_class: timestamp }
    duration:
      name: For how long
      default: { hours: 6 }
      selector: { duration: }
    actions:
      name: Actions
      selector: { action: }

variables:
  sensor: !input still_since
  duration: !input duration
triggers:
  - trigger: time
    at:
      entity_id: !input still_since
      offset: !input duration
  # The time trigger skips a deadline that passed while the sensor had no value.
  - trigger: state
    entity_id: !input still_since
    to: null
  - trigger: homeassistant
    event: start
conditions:
  - >-
    {% set since = as_datetime(states(sensor), none) %}
    {% set period = timedelta(**duration) if duration is mapping else as_timedelta(duration | string) %}
    {% set last_run = this.attributes.get('last_triggered') %}
    {{ since is not none and (trigger.platform == 'time' or since + period <= now())
       and (not last_run or as_timestamp(last_run) < as_timestamp(since)) }}
actions: !input actions
