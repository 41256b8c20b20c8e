blueprint:
  name: Answer blepos's questions from a phone
  description: >-
    Shows each of blepos's questions, such as "Which room is phone in now?", as a notification in
    the Home Assistant app. One tap answers it. The notification is removed when the question is
    answered or withdrawn. Learning must be turned on in blepos.
  domain: automation
  input:
    phone:
      name: The phone to notify
      selector:
        device:
          filter: { integration: mobile_app }
    tags:
      name: Ask only about these tags
      description: Their names in blepos. Leave it empty for every tag.
      default: []
      selector:
        text: { multiple: true }
    prefix:
      name: Topic prefix
      description: Leave it, unless you changed mqtt.prefix.
      default: blepos
      selector: { text: }

mode: queued
trigger_variables:
  prefix: !input prefix
variables:
  phone: !input phone
  tags: !input tags
triggers:
  - trigger: mqtt
    topic: "{{ prefix }}/question"
    id: question
  - trigger: event
    event_type: mobile_app_notification_action
    id: answer
conditions:
  # The question is retained, so it arrives again after each restart.
  # An action is "blepos|<automation>|<question>|<zone>".
  - >-
    {% if trigger.id == 'answer' %}
      {{ trigger.event.data.get('action', '').startswith('blepos|' ~ this.entity_id ~ '|') }}
    {% elif trigger.payload %}
      {% set question = trigger.payload_json %}
      {% set last_run = as_timestamp(this.attributes.get('last_triggered'), 0) %}
      {{ (not tags or question.tag in tags)
         and question.asked > min(last_run, as_timestamp(now()) - 30) }}
    {% else %}
      {{ this.attributes.get('last_triggered') is not none }}
    {% endif %}
actions:
  - variables:
      notify_action: "notify.mobile_app_{{ device_attr(phone, 'name') | slugify }}"
  - choose:
      - conditions: "{{ trigger.id == 'answer' }}"
        sequence:
          - action: mqtt.publish
            data:
              topic: "{{ prefix }}/request/answer"
              qos: 1
              payload: >-
                {% set fields = trigger.event.data.action.split('|', 3) %}
                {% set zone = fields[3] or trigger.event.data.get('reply_text') or '' %}
                {{ {'question': fields[2] | int, 'zone': zone | string | trim} | to_json }}
      - conditions: "{{ trigger.payload != '' }}"
        sequence:
          # Android shows the first three actions.
          - action: "{{ notify_action }}"
            data:
              title: blepos
              message: "{{ trigger.payload_json.text }}"
              data:
                tag: "{{ prefix }}-question"
                actions: >-
                  {% set question = trigger.payload_json %}
                  {% set id = 'blepos|' ~ this.entity_id ~ '|' ~ question.question ~ '|' %}
                  {% set buttons = namespace(zones=[]) %}
                  {% for zone in question.zones[:8] %}
                    {% set buttons.zones = buttons.zones + [{'action': id ~ zone, 'title': zone}] %}
                  {% endfor %}
                  {{ buttons.zones[:2]
                     + [{'action': id, 'title': 'Another room', 'behavior': 'textInput'}]
                       * (question.can_add_zone or question.zones | length > 2)
                     + buttons.zones[2:] + [{'action': id ~ ' ', 'title': 'Not sure'}] }}
    default:
      - action: "{{ notify_action }}"
        data:
          message: clear_notification
          data:
            tag: "{{ prefix }}-question"
