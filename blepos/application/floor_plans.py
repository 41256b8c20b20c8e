"""Floor plan images, from their upload until a site edit references them."""

import asyncio

from blepos.application.workspace import MAX_FILE_VERSIONS, Workspace
from blepos.errors import InputError
from blepos.storage.edits.versions import VersionStore, write_private_file
from blepos.storage.toml import read_text
lazy from blepos.storage.edits import plan_images  # Pillow takes 5 MB of memory


class PlanUploads:
    """Holds the latest uploaded image in memory, so that a cancelled upload leaves no file."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._lock = asyncio.Lock()  # decoding an image can take 200 MB
        self._image: plan_images.PlanImage | None = None

    async def add_image(self, data: bytes) -> plan_images.PlanImage:
        """Return the sanitised image of the upload `data`, and hold it for `save_image`."""
        async with self._lock:
            self._image = await asyncio.to_thread(plan_images.sanitize_image, data)
            return self._image

    def save_image(self, name: str) -> None:
        """Write the uploaded image `name`, and delete images that no site version references."""
        if not (image := self._image) or image.name != name:
            raise InputError("another picture has been uploaded meanwhile; try again")
        site_path = self._workspace.site_path
        files = [
            *VersionStore(site_path, MAX_FILE_VERSIONS).list_versions().values(),
            *site_path.parent.glob("*.toml"),
            *[site_path] * site_path.exists(),
        ]
        texts = [*map(read_text, files), str(self._workspace.installation.site)]
        for file in site_path.parent.glob(plan_images.NAME_PATTERN):
            if not any(file.name in text for text in texts):
                file.unlink()
        write_private_file(site_path.parent / name, image.data)
