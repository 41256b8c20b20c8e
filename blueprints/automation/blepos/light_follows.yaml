blueprint:
  name: The light follows a person
  description: >-
    Turns on the lights of the area that a person or tag enters, and turns off those of an area
    that all of them have left. A room and its area must have the same name. A restart, an outage
    or a device that is silent for less than its `not_home_after_s` changes no light.
  domain: automation
  input:
    rooms:
      name: The Room sensors of the people or tags
      selector:
        entity:
          multiple: true
          filter: { integration: mqtt, domain: sensor }
    linger:
      name: Seconds until an empty room goes dark
      default: 30
      selector:
        number: { min: 0, max: 3600, unit_of_measurement: s }

mode: parallel
max: 100
variables:
  rooms: !input rooms
triggers:
  # Without `to`, a change of the `presumed_room` attribute triggers too.
  - trigger: state
    entity_id: !input rooms
conditions:
  # After `unavailable` the previous room is unknown, so act only on a change made since then.
  - >-
    {% set old, new = trigger.from_state, trigger.to_state %}
    {{ old is not none and new is not none and new.attributes.get('since') is number and (
         old.attributes.presumed_room != new.attributes.presumed_room
         if old.attributes.get('presumed_room') and old.state != 'unknown'
         else new.attributes.since > as_timestamp(old.last_changed)) }}
actions:
  - if: "{{ trigger.to_state.attributes.area_id is string }}"
    then:
      - action: light.turn_on
        target: { area_id: "{{ [trigger.to_state.attributes.area_id] }}" }
  - delay: { seconds: !input linger }
  # Someone whose sensor is unavailable may be in the room.
  - wait_template: "{{ rooms | select('is_state', 'unavailable') | list == [] }}"
    timeout: { hours: 1 }
    continue_on_timeout: false
  - variables:
      empty_areas: >-
        {% set left = trigger.to_state.attributes.previous_room %}
        {% set occupied = rooms | map('state_attr', 'presumed_room') | list %}
        {{ [] if left in occupied + ['away', 'elsewhere']
           else ([area_id(left), left | slugify] | select('in', areas()) | list)[:1] }}
  - condition: template
    value_template: "{{ empty_areas != [] }}"
  - action: light.turn_off
    target: { area_id: "{{ empty_areas }}" }
