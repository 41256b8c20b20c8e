"""Restoration of the last known positions after a restart."""

from tests.support import DEMO_MODEL, wait_until


def test_last_seen_position_survives_restart_until_tag_is_forgotten(web_harness):
    web_harness.start_broker()
    (web_harness.working_directory / "blepos.toml").write_text('tags.keys.id = "k"')
    first_process = web_harness.start_web_service("--readings", "--model", DEMO_MODEL)
    web_harness.publish_until_positioned("k")
    wait_until(lambda: web_harness.get_payloads("blepos/last/keys"))
    first_process.terminate()
    first_process.wait(30)
    web_harness.start_web_service("--readings", "--model", DEMO_MODEL)
    assert wait_until(lambda: web_harness.get_state().get("left"))["keys"]["zone"] == "kitchen"
    assert not web_harness.post_json("history/forget", tag="keys")
    web_harness.wait_for_state(lambda state: state["left"] == {})
    wait_until(lambda: web_harness.get_payloads("blepos/last/keys")[-1] == "")
