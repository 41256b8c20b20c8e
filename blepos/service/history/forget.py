"""Deletes tags from an installation on behalf of another process than its service."""

import asyncio
from collections.abc import Collection
from pathlib import Path

from blepos.errors import InputError
from blepos.service.home_assistant.discovery import Discovery
from blepos.service.mqtt.broker import Broker
from blepos.service.topics import Message, Topics
from blepos.storage import tag_deletion
from blepos.storage.config import Config
from blepos.storage.default_paths import CONFIG_NAME
from blepos.storage.deletion_requests import DeletionRequest, request_deletion, write_request
from blepos.storage.locks import is_service_running


def forget_tags(
    tags: Collection[str], history_path: Path, config: Config, config_path: Path | None
) -> list[str]:
    """Delete all data of `tags`, and return messages about what remains.

    A running service does the deletion itself. `config_path` is None for a history that belongs to
    no installation.
    """
    base_path = config_path or history_path.parent / CONFIG_NAME
    names_by_id = tag_deletion.resolve_stored_tags(tags, config, base_path, history_path)
    if config_path and is_service_running(config_path):
        return request_deletion(config_path, names_by_id)
    tag_deletion.delete_tags_from_history(history_path, names_by_id.keys())
    captures = tag_deletion.list_service_captures(config)
    messages = tag_deletion.delete_tag_files(names_by_id, config, base_path, history_path, captures)
    if config_path:
        # The service may have another broker or capture directory on its command line.
        write_request(config_path, DeletionRequest(names_by_id, expects_reply=False))
    if config.has_inputs:
        try:
            asyncio.run(_clear_last_positions(config, names_by_id.values()))
        except InputError, OSError:
            messages.append("The broker is out of reach; blepos clears it at its next start.")
    return messages


async def _clear_last_positions(config: Config, names: Collection[str]) -> None:
    topics = Topics(config.mqtt.prefix, config.tags)
    messages = [*topics.forget_last_positions(names)]
    if config.home_assistant:
        discovery = Discovery(config.home_assistant.prefix, config.mqtt.prefix, topics)
        owners = filter(None, map(config.get_owner, names))
        ids = [discovery.build_device_id("tag", name) for name in names]
        ids += [discovery.build_device_id("person", name) for name in owners]
        messages += [Message(discovery.get_state_topic(id), b"", retain=True) for id in ids]
    async with Broker(config.mqtt).open_client() as client:
        for message in messages:
            await client.publish(*message)
